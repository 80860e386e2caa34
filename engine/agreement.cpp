#include "engine/agreement.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <optional>
#include <string>
#include <typeinfo>
#include <vector>

#include "engine/modules/recipes.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera {
namespace {

/// Where the first rank whose `lines` are not rank 0's departs from them, in words.
std::optional<std::string> first_difference(EngineCore& core, const std::string& subject,
                                            std::vector<std::string> lines) {
  lines.emplace_back("nothing more");
  const zero::Ballots ballots = core.sequencer().meet(subject, zero::pack(lines));
  std::vector<std::string> first;
  zero::unpack(ballots[0], first);
  for (size_t rank = 1; rank < ballots.size(); ++rank) {
    zero::unpack(ballots[rank], lines);
    const auto [ours, theirs] = std::ranges::mismatch(first, lines);
    if (ours == first.end()) continue;
    return c10::str("rank 0 has ", *ours, " where rank ", rank, " has ", *theirs);
  }
  return {};
}

void require_alike(EngineCore& core, const std::string& subject, std::vector<std::string> lines) {
  const std::optional<std::string> difference = first_difference(core, subject, std::move(lines));
  if (!difference) return;
  throw PeerError(*difference + "; build the same model and pass the same options on every rank");
}

/// Only rank 0's values count, so such ranks do train one model.
void warn_of_other_dtypes(EngineCore& core) {
  std::vector<std::string> lines;
  lines.reserve(core.inventory->parameters().size());
  for (const ModelTensor& each : core.inventory->parameters()) {
    lines.push_back(c10::str("parameter ", each.name(), " as ", each.tensor.scalar_type()));
  }
  if (const auto difference = first_difference(core, "the dtypes", std::move(lines))) {
    core.log(LogLevel::warning,
             *difference + "; every rank gets rank 0's values, in the dtype of the config");
  }
}

std::string class_of(const optim::Optimizer& optimizer) {
  return c10::demangle(typeid(optimizer).name());
}

/// Null unless the user has passed one.
const optim::Optimizer* object_of(const optim::Recipe& recipe) {
  if (recipe.optimizer_origin != optim::Origin::object) return nullptr;
  return std::get<std::shared_ptr<optim::Optimizer>>(recipe.optimizer).get();
}

}  // namespace

void compare_configs(EngineCore& core) {
  const zero::Ballots texts = core.sequencer().meet("the config", core.resolved.config.to_json());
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

void compare_setups(EngineCore& core, std::span<const optim::Recipe> recipes, at::Device device) {
  require_alike(core, "the model", core.inventory->describe());
  warn_of_other_dtypes(core);
  std::vector<std::string> lines{c10::str("the device ", device.type())};
  for (const optim::Recipe& recipe : recipes) {
    const optim::Optimizer* object = object_of(recipe);
    lines.push_back(c10::str(optim::title(recipe.name()), " (", describe(recipe.optimizer_origin),
                             object != nullptr ? ", a " + class_of(*object) : "", ", scheduler ",
                             describe(recipe.scheduler_origin), ", clipping ",
                             recipe.settings.gradient_clipping,
                             recipe.settings.maximize ? ", maximizing)" : ")"));
    for (const size_t index : recipe.members) {
      lines.push_back(core.inventory->parameters()[index].name() + " in " +
                      optim::title(recipe.name()));
    }
  }
  require_alike(core, "the options", std::move(lines));
}

void compare_once_built(EngineCore& core, optim::Recipe& recipe) {
  if (recipe.optimizer_origin != optim::Origin::factory) return;
  auto& factory = std::get<OptimizerFactory>(recipe.optimizer);
  factory = [&core, make = factory, whom = optim::title(recipe.name())](const auto& groups) {
    std::shared_ptr<optim::Optimizer> built = make(groups);
    if (built) require_alike(core, whom, {c10::str("a ", class_of(*built), " as ", whom)});
    return built;
  };
}

void warn_of_private_copies(EngineCore& core, const optim::Recipe& recipe) {
  const optim::Optimizer* object = object_of(recipe);
  if (object == nullptr || core.ranks.size() == 1 || optim::is_fused(*object)) return;
  double sum = 0;
  for (const size_t index : recipe.members) {
    const at::Tensor& tensor = core.inventory->parameters()[index].tensor;
    if (!deferred::is_deferred(tensor)) sum += tensor.detach().sum(at::kDouble).item<double>();
  }
  const zero::Ballots sums =
      core.sequencer().meet("the first weights", zero::pack(static_cast<float>(sum)));
  if (std::ranges::count(sums, sums[0]) == std::ssize(sums)) return;
  core.log(LogLevel::warning,
           optim::title(recipe.name()) +
               " was built on weights that differ between ranks; if its constructor copies them, "
               "seed all ranks alike or pass a factory");
}

}  // namespace tessera
