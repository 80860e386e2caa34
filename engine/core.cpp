#include "engine/core.h"

#include <algorithm>
#include <array>
#include <iostream>
#include <utility>

#include "engine/default_log.h"
#include "engine/world_access.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera {

LogSink standard_error_of(int rank) {
  return [rank](LogLevel level, std::string_view line) {
    constexpr std::array<const char*, 3> kLabels = {"", "notice: ", "warning: "};
    if (rank != 0) return;
    std::cerr << c10::str("tessera: ", kLabels.at(static_cast<size_t>(level)), line, "\n");
  };
}

EngineCore::EngineCore(World its_world, ModulePtr its_model, const LogSink& sink)
    : world(std::move(its_world)),
      ranks(WorldAccess::ranks(world)),
      model(std::move(its_model)),
      log(sink ? sink : standard_error_of(world.rank())) {}

EngineCore::~EngineCore() {
  try {
    finish_saving();
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
  if (store) store->drain();
}

void EngineCore::call(zero::Call call, const Body& body) {
  const std::string name = call.name;
  if (!name.starts_with("Ema")) call.name = "Engine::" + name;
  if (number > 0) call.name += c10::str(" of engine ", number);
  call.check = [&, check = std::move(call.check)] {
    require_unbroken(call.name);
    adopt_moved();
    if (check) check();
  };
  sequencer().call(call, [&](const zero::Ballots& ballots) {
    timed(store->options().spans, offload::Lane::compute, name, {}, 0, [&] { body(ballots); });
  });
}

void EngineCore::call_on_shards(const std::string& name, const std::function<void()>& body) {
  call({.name = name}, [&](const zero::Ballots& /*ballots*/) {
    gatherer->release_all();
    ranks.channel(shards->plan().device).finish();
    body();
  });
}

void EngineCore::call_on_model(const std::string& name, const std::function<void()>& body) {
  call_on_shards(name, [&] {
    require_known_parameters();
    replicas->require_same();
    statistics->mend();
    body();
  });
}

void EngineCore::require_known_parameters() const {
  module_tree().for_each([&](const torch::nn::Module& module, const std::string& prefix) {
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      if (at::isIntegralType(item->scalar_type(), /*includeBool=*/true)) continue;
      const std::optional<size_t> index = inventory->look_up(prefix + item.key());
      if (index && inventory->parameters()[*index].tensor.is_same(item.value())) continue;
      throw UsageError(c10::str(
          "the parameter \"", prefix, item.key(), "\" was ", index ? "replaced" : "added",
          " after Engine::initialize, so this engine would neither train nor save it; change the ",
          "model before initialize, or call Engine::destroy and initialize a new engine"));
    }
  });
}

void EngineCore::require_between_calls(const std::string& name) const {
  if (!sequencer().in_call() && !lent) return;
  throw UsageError(name + " cannot run inside forward, backward, with_gathered or " +
                   "Ema::with_weights; call it after that has returned");
}

void EngineCore::require_unbroken(const std::string& name) const {
  if (!broken.empty()) throw UsageError(name + ": " + broken);
}

void EngineCore::adopt_moved() {
  for (size_t i = 0; i < buffer_options.size(); ++i) {
    const at::Tensor& buffer = inventory->buffers()[i].tensor;
    // The model chooses a buffer's dtype, except for those that the engine casts.
    const bool cast = (inventory->buffers()[i].with_statistics || settings().precision.buffers) &&
                      buffer.is_floating_point() &&
                      at::isFloatingType(buffer_options[i].dtype().toScalarType());
    const at::TensorOptions options =
        cast ? buffer_options[i] : buffer_options[i].dtype(buffer.dtype());
    if (buffer.device() == options.device() && buffer.dtype() == options.dtype()) continue;
    buffer.set_data(buffer.to(options));
  }
  if (std::ranges::none_of(shards->parameters(), &zero::Parameter::has_moved)) return;
  const zero::PauseInterception pause;
  gatherer->release_all();
  ranks.channel(shards->plan().device).finish();
  for (zero::Parameter& parameter : shards->parameters()) {
    if (parameter.has_moved()) gatherer->adopt(parameter);
  }
}

std::vector<size_t> EngineCore::select(const char* operation,
                                       const std::vector<std::string>& patterns) const {
  return inventory->select(patterns, [&](const std::string& miss) {
    throw UsageError(c10::str(operation, ": ", miss));
  });
}

void EngineCore::require_sound_window() const {
  if (!window_spoilt) return;
  throw UsageError(
      "an earlier backward failed part of the way, so this window's gradients are incomplete; call "
      "Engine::zero_grad on every rank, and go on with the next batch");
}

void EngineCore::publish_batch() {
  const config::BatchSettings& batch = window->batch();
  resolved.config.set("train_batch_size", batch.global)
      .set("train_micro_batch_size_per_gpu", batch.micro)
      .set("gradient_accumulation_steps", batch.accumulation);
}

void EngineCore::finish_saving() {
  if (saving.valid()) saving.get();
}

std::vector<at::Device> EngineCore::random_devices() const {
  const at::Device device = shards->plan().device;
  return device.is_cuda() ? std::vector<at::Device>{at::kCPU, device}
                          : std::vector<at::Device>{at::kCPU};
}

void EngineCore::drop_gradients() {
  hooks->uncover();
  window->reset();
  reducer->clear();
  reporter.drop_loss();
  contributed = window_spoilt = false;
}

void EngineCore::hand_back() {
  sequencer().call({.name = "Engine::destroy"}, [&](const zero::Ballots& /*ballots*/) {
    finish_saving();
    adopt_moved();
    gatherer->release_all();
    std::vector<size_t> sharded;
    for (const zero::Parameter& each : shards->parameters()) {
      if (each.unit->plan().shards_weights) sharded.push_back(each.index);
    }
    replicas->require_same(sharded);
    if (statistics) statistics->mend();
    sequencer().lockstep("the end of training", [&] { store->drain(); });
    // Whole weights may need the room.
    broken = "the engine has given up its state; call destroy again";
    gatherer->trim();
    for (zero::Unit& unit : shards->units()) unit.drop_state();
    for (zero::Unit& unit : shards->units()) {
      if (!unit.plan().shards_weights) continue;
      const at::Tensor whole = store->ledger().allocate(MemoryKind::weights, shards->plan().device,
                                                        unit.plan().dtype, unit.whole().size());
      sequencer().lockstep("the weights of " + unit.name(),
                           [&] { shards->communicator().gather_weights(unit, whole); });
      for (const zero::Parameter* parameter : unit.parameters) parameter->bind(whole);
    }
  });
}

}  // namespace tessera
