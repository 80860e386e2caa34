#include "engine/optim/registry.h"

#include <c10/util/overloaded.h>

#include <map>
#include <mutex>

#include "engine/optim/lamb.h"
#include "engine/optim/muon.h"
#include "tessera/error.h"

namespace tessera::optim {
namespace {

template <class Signature>
class Makers {
 public:
  using Make = std::function<Signature>;

  static Makers& instance() {
    static Makers makers;
    return makers;
  }

  void add(const char* operation, const std::string& name, Make make) {
    if (name.empty() || !make)
      throw UsageError(c10::str(operation, ": give a name and a function"));
    const std::lock_guard lock(mutex_);
    makers_[name] = std::move(make);
  }

  Make at(const std::string& name) {
    const std::lock_guard lock(mutex_);
    return makers_.at(name);
  }

  std::vector<std::string> names() {
    const std::lock_guard lock(mutex_);
    std::vector<std::string> all;
    all.reserve(makers_.size());
    for (const auto& entry : makers_) all.push_back(entry.first);
    return all;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Make> makers_;
};

using OptimizerMakers =
    Makers<std::shared_ptr<Optimizer>(const std::vector<OptimizerParamGroup>&, const Config&)>;
using SchedulerMakers = Makers<SchedulerSource(Optimizer&, const Config&)>;

}  // namespace

std::vector<std::string> registered_optimizers() { return OptimizerMakers::instance().names(); }
std::vector<std::string> registered_schedulers() { return SchedulerMakers::instance().names(); }

std::shared_ptr<Optimizer> make_configured(const config::OptimizerSettings& settings,
                                           const std::vector<OptimizerParamGroup>& groups) {
  using Result = std::shared_ptr<Optimizer>;
  const auto make =
      c10::overloaded([&](const kernels::Rule& rule) { return make_fused(groups, rule); },
                      [&](const config::LambSettings& lamb) -> Result {
                        return std::make_shared<Lamb>(groups, lamb);
                      },
                      [&](const config::MuonSettings& muon) -> Result {
                        return std::make_shared<Muon>(groups, muon);
                      },
                      [&](const config::RegisteredSettings& registered) {
                        return OptimizerMakers::instance().at(settings.type)(
                            groups, Config::from_string(registered.params));
                      });
  return std::visit(make, settings.algorithm);
}

SchedulerSource make_registered(const config::SchedulerSettings& settings, Optimizer& optimizer) {
  const auto& registered = std::get<config::RegisteredSettings>(settings.algorithm);
  return SchedulerMakers::instance().at(settings.type)(optimizer,
                                                       Config::from_string(registered.params));
}

}  // namespace tessera::optim

namespace tessera {

void register_optimizer(const std::string& name, optim::OptimizerMakers::Make make) {
  optim::OptimizerMakers::instance().add("register_optimizer", name, std::move(make));
}

void register_scheduler(const std::string& name, optim::SchedulerMakers::Make make) {
  optim::SchedulerMakers::instance().add("register_scheduler", name, std::move(make));
}

}  // namespace tessera
