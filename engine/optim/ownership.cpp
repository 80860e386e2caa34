#include "engine/optim/ownership.h"

#include <array>
#include <type_traits>

namespace tessera::optim {
namespace {

template <class Source>
Origin origin_of_source(const Source& source, bool configured) {
  const Origin otherwise = configured ? Origin::config : Origin::none;
  return std::visit(
      [&]<class Held>(const Held& held) {
        if constexpr (std::is_same_v<Held, std::monostate>) {
          return otherwise;
        } else if constexpr (std::is_same_v<Held, ScheduleFunction>) {
          return held ? Origin::function : otherwise;
        } else if constexpr (requires { held.get(); }) {
          return held ? Origin::object : otherwise;
        } else {
          return held ? Origin::factory : otherwise;
        }
      },
      source);
}

}  // namespace

Origin origin_of(const OptimizerSource& argument, bool configured) {
  return origin_of_source(argument, configured);
}

Origin origin_of(const SchedulerSource& argument, bool configured) {
  return origin_of_source(argument, configured);
}

std::optional<std::string> refusal(Origin optimizer, Origin scheduler) {
  if (optimizer == Origin::none && scheduler != Origin::none) {
    return std::string("there is a scheduler ") + describe(scheduler) +
           " but no optimizer; add an \"optimizer\" section to the config or pass an optimizer, or "
           "drop the scheduler to run forward only";
  }
  if (scheduler == Origin::object && optimizer != Origin::object) {
    return std::string("a scheduler object is already bound to an optimizer, and the one ") +
           describe(optimizer) +
           " does not exist yet; pass a scheduler factory instead, or build the scheduler on "
           "*engine.optimizer() after initialize and call engine.set_scheduler";
  }
  return {};
}

const char* describe(Origin origin) {
  constexpr std::array<const char*, 5> kWords = {"none", "from the config", "from your function",
                                                 "from your factory", "your object"};
  return kWords.at(static_cast<size_t>(origin));
}

std::string title(const std::string& name) {
  return name.empty() ? "the optimizer" : "the optimizer \"" + name + "\"";
}

}  // namespace tessera::optim
