#include "integrations/exported/baked_in.h"

#include <algorithm>

namespace tessera::exported {
namespace {

bool is_mode(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return name == "train" || name == "training" || name == "use_input_stats" || name == "dropout_p";
}

}  // namespace

bool takes_mode(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), is_mode);
}

std::optional<ModeArgument> mode_argument(const c10::FunctionSchema& schema,
                                          const Literal& literal) {
  const auto found = std::ranges::find_if(schema.arguments(), is_mode);
  if (found == schema.arguments().end()) return {};
  const size_t index = found - schema.arguments().begin();
  const std::optional<c10::IValue> mode = literal(index);
  if (!mode) return {};
  if (mode->isDouble()) {
    return mode->toDouble() > 0 ? std::optional(ModeArgument{index, true, 0.0}) : std::nullopt;
  }
  const auto named = [&](const char* name) -> std::optional<c10::IValue> {
    const std::optional<int> at = schema.argumentIndexWithName(name);
    return at ? literal(*at) : std::nullopt;
  };
  for (const char* rate : {"p", "dropout"}) {
    if (named(rate) == c10::IValue(0.0)) return {};
  }
  // Without running statistics, a norm uses those of its batch in both modes.
  if (schema.name().find("_norm") != std::string::npos &&
      (!schema.argumentIndexWithName("running_mean") ||
       named("running_mean").value_or(0).isNone())) {
    return {};
  }
  return ModeArgument{index, !mode->isBool() || mode->toBool(), false};
}

void BakedIn::note(const ModeArgument& mode, Finding finding) {
  std::optional<Finding>& sign = mode.trains ? trains : evaluates;
  if (!sign) sign = std::move(finding);
}

}  // namespace tessera::exported
