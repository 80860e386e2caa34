#include "engine/setup/agreement.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <optional>
#include <string>
#include <typeinfo>
#include <vector>

#include "engine/deferred/recipes.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

/// Where the first rank whose `lines` are not rank 0's departs from them, in words.
std::optional<std::string> first_difference(zero::Ranks& ranks, const std::string& subject,
                                            std::vector<std::string> lines) {
  lines.emplace_back("nothing more");
  const std::vector<std::vector<std::string>> all = ranks.order().all_gather(subject, lines);
  const std::vector<std::string>& first = all[0];
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const auto [ours, theirs] = std::ranges::mismatch(first, all[rank]);
    if (ours == first.end()) continue;
    return c10::str("rank 0 has ", *ours, " where rank ", rank, " has ", *theirs);
  }
  return {};
}

void require_alike(zero::Ranks& ranks, const std::string& subject, std::vector<std::string> lines) {
  const std::optional<std::string> difference = first_difference(ranks, subject, std::move(lines));
  if (!difference) return;
  throw PeerError(*difference + "; build the same model and pass the same options on every rank");
}

/// Only rank 0's values count, so such ranks do train one model.
void warn_of_other_dtypes(zero::Ranks& ranks, const Model& model, const LogSink& log) {
  std::vector<std::string> lines;
  lines.reserve(model.parameters().size());
  for (const ModelTensor& each : model.parameters()) {
    lines.push_back(c10::str("parameter ", each.name(), " as ", each.tensor.scalar_type()));
  }
  if (const auto difference = first_difference(ranks, "the dtypes", std::move(lines))) {
    log(LogLevel::warning,
        *difference + "; every rank gets rank 0's values, in the dtype of the config");
  }
}

std::string class_of(const optim::Optimizer& optimizer) {
  return c10::demangle(typeid(optimizer).name());
}

/// Null unless the user has passed one.
const optim::Optimizer* object_of(const optim::OptimizerSpec& spec) {
  if (spec.optimizer_origin != optim::Origin::object) return nullptr;
  return std::get<std::shared_ptr<optim::Optimizer>>(spec.optimizer).get();
}

}  // namespace

void compare_configs(zero::Ranks& ranks, const Config& config) {
  const auto texts = ranks.order().all_gather("the config", config.to_json());
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) continue;
    std::vector<std::string> differences =
        config::differences(Config::from_string(texts[0]), Config::from_string(texts[rank]));
    std::erase_if(differences, [](const std::string& line) {
      return fits("*nvme_path*", line) || fits("tessera.trace*", line) ||
             fits("*.output_path: *", line) || fits("*.job_name: *", line);
    });
    if (differences.empty()) continue;
    throw PeerError(c10::str("ranks 0 and ", rank, " have different configs; give them the same: ",
                             c10::Join("; ", differences)));
  }
}

void compare_setups(zero::Ranks& ranks, const Model& model,
                    std::span<const optim::OptimizerSpec> specs, at::Device device,
                    const LogSink& log) {
  require_alike(ranks, "the model", model.describe());
  warn_of_other_dtypes(ranks, model, log);
  std::vector<std::string> lines{c10::str("the device ", device.type())};
  for (const optim::OptimizerSpec& spec : specs) {
    const optim::Optimizer* object = object_of(spec);
    lines.push_back(c10::str(optim::title(spec.name()), " (", describe(spec.optimizer_origin),
                             object != nullptr ? ", a " + class_of(*object) : "", ", scheduler ",
                             describe(spec.scheduler_origin), ", clipping ",
                             spec.settings.gradient_clipping,
                             spec.settings.maximize ? ", maximizing)" : ")"));
    for (const size_t index : spec.members) {
      lines.push_back(model.parameters()[index].name() + " in " + optim::title(spec.name()));
    }
  }
  require_alike(ranks, "the options", std::move(lines));
}

void compare_once_built(zero::Ranks& ranks, optim::OptimizerSpec& spec) {
  if (spec.optimizer_origin != optim::Origin::factory) return;
  auto& factory = std::get<OptimizerFactory>(spec.optimizer);
  factory = [&ranks, make = factory, whom = optim::title(spec.name())](const auto& groups) {
    std::shared_ptr<optim::Optimizer> built = make(groups);
    if (built) require_alike(ranks, whom, {c10::str("a ", class_of(*built), " as ", whom)});
    return built;
  };
}

void warn_of_private_copies(zero::Ranks& ranks, const Model& model,
                            const optim::OptimizerSpec& spec, const LogSink& log) {
  const optim::Optimizer* object = object_of(spec);
  if (object == nullptr || ranks.size() == 1 || optim::is_fused(*object)) return;
  double sum = 0;
  for (const size_t index : spec.members) {
    const at::Tensor& tensor = model.parameters()[index].tensor;
    if (!deferred::is_deferred(tensor)) sum += tensor.detach().sum(at::kDouble).item<double>();
  }
  const auto sums =
      ranks.order().all_gather("the first weights", zero::pack(static_cast<float>(sum)));
  if (zero::first_different(sums) == 0) return;
  log(LogLevel::warning,
      optim::title(spec.name()) +
          " was built on weights that differ between ranks; if its constructor copies them, "
          "seed all ranks alike or pass a factory");
}

}  // namespace tessera
