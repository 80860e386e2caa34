// The time of a training step and of its phases, and how much of its transfers the overlap hides.

#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "integrations/command/bench/probes.h"
#include "integrations/command/bench/step_times.h"
#include "integrations/models/gpt.h"
#include "integrations/scratch_folder.h"
#include "offload/timeline.h"
#include "tessera/deferred.h"

namespace tessera::bench {
namespace {

constexpr int kSteps = 3;

double trace_clock() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>(now).count();
}

struct TimedSteps {
  double seconds = 0;
  PhaseSeconds phases = {};
  double transfer_seconds = 0;
  bool moves_between_tiers = false;
  MemoryReport memory = {};
};

/// Adds up the time from `since` on in which some transfer was under way. Their spans may nest.
void read_transfers(std::istream& trace, double since, TimedSteps& steps) {
  using offload::Lane;
  std::vector<std::pair<double, double>> spans;
  for (const Json& event : Json::parse(trace)) {
    if (event.at("ph") != "X" || event.at("ts") < since) continue;
    const auto lane = event.at("tid").get<Lane>();
    if (lane == Lane::compute || lane == Lane::update) continue;
    steps.moves_between_tiers |= lane != Lane::collectives;
    spans.emplace_back(event.at("ts").get<double>(), event.at("dur").get<double>());
  }
  std::ranges::sort(spans);
  double reached = since;
  for (const auto& [begin, length] : spans) {
    steps.transfer_seconds += std::max(0.0, begin + length - std::max(begin, reached)) / 1e6;
    reached = std::max(reached, begin + length);
  }
}

/// Opens `trace` and takes its name away, so that an interrupted run does not leave it behind.
Engine traced_engine(const ModulePtr& model, Config config, const EngineOptions& options,
                     std::ifstream& trace) {
  const ScratchFolder folder("tessera-bench");
  config.set("tessera.trace", (folder.path() / "trace.json").string());
  Engine engine = Engine::initialize(model, config, options);
  trace.open(std::filesystem::directory_iterator(folder.path())->path());
  return engine;
}

/// Both kinds of run are traced, so that they differ in the overlap alone.
TimedSteps time_steps(const World& world, const OffloadPlan& plan, const Config& config,
                      bool with_phases, const LogSink& log) {
  std::ifstream trace;
  TimedSteps steps;
  double last_began = 0;
  {
    const auto model = build_deferred([&] { return std::make_shared<models::Gpt>(plan.model); });
    Engine engine = traced_engine(model, config, {.world = world, .log = log}, trace);
    const at::Tensor rows = at::randint(
        plan.model.vocab, {engine.train_micro_batch_size_per_gpu(), plan.model.positions + 1});
    const auto loss = [&](const at::Tensor& tokens) {
      return model->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1));
    };
    const auto forward = [&] {
      if (engine.micro_steps() % engine.gradient_accumulation_steps() == 0) {
        last_began = trace_clock();
      }
      return engine.forward(loss, rows);
    };
    steps.seconds = time_step(engine, forward, kSteps);
    if (with_phases) steps.phases = time_phases(engine, forward, kSteps);
    steps.memory = engine.memory();
  }
  read_transfers(trace, last_began, steps);
  return steps;
}

}  // namespace

StepProbe probe_step(const World& world, const OffloadPlan& plan) {
  Config config = plan.config;
  const TimedSteps usual = time_steps(world, plan, config, /*with_phases=*/true, {});
  const TimedSteps serial =
      time_steps(world, plan, config.set("tessera.synchronous", true),
                 /*with_phases=*/false, [](LogLevel /*level*/, std::string_view /*line*/) {});
  const double transfers = world.all_reduce(serial.transfer_seconds, ReduceOp::max);
  const PhaseSeconds& phases = usual.phases;
  // Between phases that wait for each other, only transfers overlap.
  const double in_turn = phases.forward + phases.backward + phases.update;
  const double hidden = std::clamp((serial.seconds - in_turn) / transfers, 0.0, 1.0);
  StepProbe probe{.step = {{"seconds", usual.seconds},
                           {"forward_seconds", phases.forward},
                           {"backward_seconds", phases.backward},
                           {"update_seconds", phases.update},
                           {"bound_seconds", phases.bound()},
                           {"over_bound", usual.seconds / phases.bound()},
                           {"synchronous_seconds", serial.seconds},
                           {"transfer_seconds", transfers},
                           {"hidden_share", serial.moves_between_tiers ? Json(hidden) : Json()}}};
  using enum MemoryKind;
  for (const MemoryKind kind : {weights, gathered_weights, buffers}) {
    probe.fixed_device_bytes += usual.memory.of(kind, MemoryTier::device).peak_bytes;
  }
  for (const MemoryKind kind : {gradients, masters, optimizer_state}) {
    probe.state_bytes += usual.memory.of(kind).peak_bytes;
  }
  return probe;
}

}  // namespace tessera::bench
