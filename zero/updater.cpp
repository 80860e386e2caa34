#include "zero/updater.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace tessera::zero {

void Updater::update(Assignments assignments, std::span<const int32_t> order) {
  for (Parameter& parameter : shards_.parameters()) {
    const std::optional<Assignment>& assignment = assignments[parameter.index];
    if (!assignment) continue;
    // SGD's momentum starts from the first gradient that it sees.
    const auto* sgd = std::get_if<kernels::Sgd>(&assignment->rule);
    if (sgd == nullptr || sgd->momentum != 0) ++parameter.steps;
  }
  std::vector<Unit*> now;
  std::vector<Unit*> later;
  for (const int32_t index : order) {
    Unit& unit = shards_.units().at(index);
    const bool assigned = std::ranges::any_of(unit.parameters, [&](const Parameter* each) {
      return assignments[each->index].has_value();
    });
    if (assigned) (overlaps(unit) ? later : now).push_back(&unit);
  }
  UpdatePass own_pass(shards_, now, assignments, offload::Lane::compute);
  const auto workers_pass =
      std::make_shared<UpdatePass>(shards_, later, assignments, offload::Lane::update);
  for (Unit* unit : now) {
    own_pass.update(*unit);
    shards_.all_gather_weights(*unit);
  }
  shards_.context().finish();
  if (!later.empty()) hand_over(std::move(later), workers_pass);
}

bool Updater::overlaps(const Unit& unit) const {
  const Plan& plan = shards_.plan();
  // At stage 3, programs may use the persistent weights in any way.
  return plan.overlaps_update && unit.plan().shards_weights == plan.shards_weights() &&
         unit.placement().state != offload::Placement{plan.device};
}

void Updater::hand_over(std::vector<Unit*> units, const std::shared_ptr<UpdatePass>& pass) {
  const at::Device device = shards_.plan().device;
  if (!worker_) {
    worker_.emplace(device, offload::Stream::Issue::from_thread);
    worker_->run([] { pthread_setname_np(pthread_self(), "tessera-update"); });
    // The other ranks need this one's weights, and the worker needs LibTorch's statics.
    exit_hook_.emplace([this] { wait_or_warn(); });
  }
  pending_ = std::move(units);
  run_on_worker([] {}, {offload::Event::now(device)});
  for (Unit* unit : pending_) {
    unit->pending_update = run_on_worker([pass, unit] { pass->update(*unit); });
  }
  run_on_worker([this] {
    shards_.context().finish();
    shards_.ranks().transport().share({}, tag_.get());
  });
  for (Unit* unit : pending_) {
    if (unit->plan().shards_weights) continue;
    pending_weights_.hide(*unit, shards_.has_copies(*unit)
                                     ? shards_.communicator().all_gather_when_updated(*unit)
                                     : *unit->pending_update);
  }
  watch();
}

offload::Event Updater::run_on_worker(std::function<void()> work,
                                      std::vector<offload::Event> after) {
  auto guarded = [this, work = std::move(work)] {
    try {
      work();
    } catch (const std::exception& error) {
      failed_ = true;
      // The other ranks may be waiting for these weights already.
      HostTransport& transport = shards_.ranks().transport();
      transport.abort(c10::str("rank ", transport.rank(), " failed in the update: ", error.what()));
      throw;
    }
  };
  return worker_->run(std::move(guarded), std::move(after));
}

void Updater::wait() {
  if (pending_.empty()) return;
  std::exception_ptr failure;
  const auto attempt = [&](const auto& part) {
    try {
      part();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };
  attempt([&] { worker_->finish(at::kCPU); });
  attempt([&] { shards_.communicator().finish_background(); });
  if (failure) shards_.context().recover();
  pending_weights_.show_all();
  for (Unit* unit : std::exchange(pending_, {})) unit->pending_update.reset();
  if (!failure) return;
  failed_ = true;
  std::rethrow_exception(failure);
}

void Updater::wait_or_warn() noexcept {
  try {
    wait();
  } catch (const std::exception& error) {
    shards_.context().options().log(
        LogLevel::warning,
        c10::str("the last update failed, so the weights may be half updated: ", error.what()));
  }
}

}  // namespace tessera::zero
