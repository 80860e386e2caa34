// The engine's calls that change optimizer state.

#include "engine/core.h"
#include "tessera/error.h"

namespace tessera {
namespace {

void call_with_patterns(EngineCore& core, const std::string& name,
                        const std::vector<std::string>& patterns,
                        const std::function<void(const std::vector<size_t>&)>& body) {
  const std::string operation = "Engine::" + name;
  core.require_between_calls(operation);
  core.call_on_shards(name, [&] {
    const std::vector<size_t> chosen = core.select(operation.c_str(), patterns);
    core.sequencer().meet("the state of " + c10::Join(", ", patterns));
    body(chosen);
  });
}

}  // namespace

void Engine::reset_optimizer_state(const std::vector<std::string>& patterns) {
  EngineCore& engine = core();
  call_with_patterns(engine, "reset_optimizer_state", patterns,
                     [&](const auto& chosen) { engine.optimizers->reset_state(chosen); });
}

void Engine::set_optimizer_state(const std::vector<std::string>& patterns, const StateDict& state) {
  EngineCore& engine = core();
  call_with_patterns(engine, "set_optimizer_state", patterns, [&](const auto& chosen) {
    StateDict values;
    for (const auto& item : state) {
      if (rank() != 0) break;
      const at::Tensor& value = item.value();
      if (!value.defined() || value.layout() != at::kStrided || value.is_complex() ||
          value.is_meta() || !optim::has_values(value)) {
        throw UsageError("Engine::set_optimizer_state: \"" + item.key() +
                         "\" has no real, dense values; give it a tensor that has");
      }
      values.insert(item.key(), value.dim() == 0 ? value.detach().cpu() : value.detach());
    }
    engine.optimizers->set_state(chosen, values);
  });
}

}  // namespace tessera
