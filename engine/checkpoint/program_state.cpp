#include "engine/checkpoint/program_state.h"

#include <ATen/Context.h>

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "tessera/error.h"

namespace tessera::checkpoints {

ProgramState::ProgramState(const zero::Ranks& ranks, at::Device device) : ranks_(ranks) {
  if (device.is_cuda()) generators_.push_back(device);
}

void ProgramState::add(const std::string& name, Stateful state) {
  if (!state.save || !state.load) {
    throw UsageError("Engine::register_state: \"" + name +
                     "\" needs both functions, save and load");
  }
  registered_[name] = std::move(state);
}

void ProgramState::save(SavePlan& plan, const SaveOptions& /*options*/) {
  const std::string own = rank_prefix(ranks_.rank());
  for (const at::Device device : generators_) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    plan.add_whole(c10::str(own, "random/", device.type()), generator.get_state());
  }
  Json& states = plan.own["states"] = Json::object();
  for (const auto& [name, stateful] : registered_) {
    Json& keys = states[name] = Json::array();
    for (const auto& item : stateful.save()) {
      if (!item.value().defined() || item.value().layout() != at::kStrided) {
        throw UsageError("the state \"" + name + "\" saves \"" + item.key() +
                         "\" undefined or sparse; save dense tensors only");
      }
      keys.push_back({item.key(), c10::str(own, "state/", plan.entries.size())});
      plan.add_whole(keys.back()[1], item.value());
    }
  }
}

void ProgramState::plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) {
  if (options.load_module_only) return;
  plan_registered(plan, reader);
  plan_generators(plan, reader);
}

void ProgramState::plan_registered(LoadPlan& plan, const Reader& reader) {
  const auto warn = [&](const std::string& text) { plan.log_later(LogLevel::warning, text); };
  const Json& states = reader.manifest().at("ranks").at(counterpart(ranks_, reader)).at("states");
  for (const auto& [name, keys] : members_of(states)) {
    if (!registered_.contains(name)) {
      warn("the checkpoint's state " + files::excerpt(name) +
           " is not loaded; call register_state before loading");
      continue;
    }
    StateDict state;
    for (const Json& key : elements_of(keys))
      state.insert(key.at(0).get<std::string>(), read_whole(reader.at(key.at(1))));
    plan.later([&stateful = registered_[name], state] { stateful.load(state); });
  }
  for (const auto& entry : registered_) {
    if (!states.contains(entry.first))
      warn("the checkpoint has no state \"" + entry.first + "\", which stays as it is");
  }
}

// Ranks that the saved run did not have keep their generators.
void ProgramState::plan_generators(LoadPlan& plan, const Reader& reader) const {
  for (const at::Device device : generators_) {
    const Stored* stored =
        reader.find(c10::str(rank_prefix(ranks_.rank()), "random/", device.type()));
    if (stored == nullptr) continue;
    const at::Tensor state = read_whole(*stored);
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generator.clone().set_state(state);  // Throws if it is no such state.
    plan.later([generator, state]() mutable {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    });
  }
}

}  // namespace tessera::checkpoints
