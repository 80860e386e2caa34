// The one place that knows all of an engine's parts. It builds them, hands each its collaborators,
// and passes the public calls on to them.

#include "tessera/engine.h"

#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/checkpoint/program_state.h"
#include "engine/checkpoint/shared_folder.h"
#include "engine/deferred/recipes.h"
#include "engine/ema_weights.h"
#include "engine/model/initial_weights.h"
#include "engine/model/max_norm.h"
#include "engine/model/rnn_weights.h"
#include "engine/model/weight_io.h"
#include "engine/model/whole_tensors.h"
#include "engine/monitor/reporter.h"
#include "engine/monitor/trial.h"
#include "engine/monitor/weight_observer.h"
#include "engine/setup/agreement.h"
#include "engine/setup/auto_placement.h"
#include "engine/setup/memory_check.h"
#include "engine/setup/out_of_memory.h"
#include "engine/setup/trial_observer.h"
#include "engine/setup/undo.h"
#include "engine/step/backward.h"
#include "engine/step/forward.h"
#include "engine/step/train_step.h"
#include "engine/world/default_log.h"
#include "engine/world/devices.h"
#include "engine/world/world_access.h"
#include "offload/host_copy.h"
#include "tessera/error.h"

namespace tessera {

/// The parts, in the order in which `assemble` builds them. Each refers only to those before it.
class [[gnu::visibility("hidden")]] Engine::Impl {
 public:
  Impl(World its_world, const LogSink& sink)
      : world(std::move(its_world)),
        ranks(WorldAccess::ranks(world)),
        log(sink ? sink : standard_error_of(world.rank())) {}

  /// Inside a collective call.
  void assemble(const ModulePtr& module, const Config& config, const EngineOptions& options,
                Undo& undo);
  /// Collective. Gives every parameter whole weights of its own.
  void hand_back();
  /// Inside a collective call.
  void carry_out(const checkpoints::LoadPlan& plan);
  /// A collective call that changes the optimizer state of the parameters that fit `patterns`.
  void change_state(const std::string& name, const std::vector<std::string>& patterns,
                    const std::function<void(const std::vector<size_t>&)>& change);

  /// For work outside `calls`: explains it if the device runs out of memory.
  template <class Work>
  auto explaining(const Work& work) {
    try {
      return work();
    } catch (c10::OutOfMemoryError& error) {
      explain(error);
      throw;
    }
  }

  const config::Settings& settings() const { return resolved.settings; }
  WholeTensors whole_tensors() { return {*model, *sharded}; }

  World world;
  zero::Ranks& ranks;
  LogSink log;
  at::Device device = at::kCPU;
  at::ScalarType model_dtype = at::kFloat;
  std::optional<TrialObserver> trial;
  config::Resolved resolved;
  std::optional<Model> model;
  std::optional<monitor::Reporter> reporter;
  std::optional<RnnWeights> rnn_weights;
  std::optional<Trace> trace;
  std::optional<zero::ShardedModel> sharded;
  std::optional<CallRunner> calls;
  std::optional<checkpoints::Checkpointer> checkpointer;
  std::optional<optim::Optimizers> optimizers;
  std::optional<AutoPlacement> placement;
  std::optional<SharedMaxNorm> max_norm;
  std::optional<GradScaler> scaler;
  std::optional<Accumulator> accumulator;
  std::optional<PhaseTimer> timer;
  std::optional<Forward> forward;
  std::optional<Backward> backward;
  std::optional<TrainStep> step;
  std::optional<SavedModel> saved_model;
  std::optional<EmaWeights> averages;
  std::optional<checkpoints::ProgramState> program_state;

 private:
  void explain(c10::OutOfMemoryError & error) {
    explain_out_of_memory(error, settings(), device,
                          sharded ? sharded->context().tracker().report() : MemoryReport());
  }
  std::vector<optim::OptimizerSpec> examine(const ModulePtr& module, const Config& config,
                                            const EngineOptions& options);
  bool open_monitors(const EngineOptions& options, const checkpoints::Lineage& lineage);
  void shard(const ShardingPlan& sharding, const InitialWeights& values,
             const WeightSink& on_weights);
  void build_step(bool monitored);
};

void Engine::Impl::assemble(const ModulePtr& module, const Config& config,
                            const EngineOptions& options, Undo& undo) {
  const int64_t number = ranks.next_engine_number();
  const checkpoints::Lineage lineage;
  device = claim_device(options.device, ranks, log);
  const std::vector<optim::OptimizerSpec> specs = examine(module, config, options);
  const bool monitored = open_monitors(options, lineage);
  const InitialWeights values(*model, ranks.rank() == 0 ? options.weights : "", log);
  for (const optim::OptimizerSpec& spec : specs) warn_of_private_copies(ranks, *model, spec, log);

  undo.remember(*model, specs);
  model->apply_freeze_config(settings().freeze, log);
  const config::ModelSize size = size_of(*model, specs);
  if (trial) trial->note_plan(resolved.config, size, host_bytes_of(*model), device, ranks.size());
  rnn_weights.emplace(model->tree(), *model,
                      at::dtype(scalar_type(settings().precision.weights)).device(device));
  ShardingPlan sharding = plan_sharding(settings(), *model, specs, rnn_weights->places(), device,
                                        ranks, options.threads, log);
  if (settings().zero.auto_placement) {
    place_at_first(sharding, size, host_bytes_of(*model), settings().zero.spare_device_memory,
                   ranks, log);
  } else {
    check_memory(settings(), sharding, ranks, size, host_bytes_of(*model));
  }
  shard(sharding, values, options.on_weights);

  calls.emplace(*model, *sharded, number, [this](c10::OutOfMemoryError& error) { explain(error); });
  const auto on_resume = [this](const checkpoints::Lineage& checkpoint, bool branches) {
    reporter->monitors().resume_from(
        {step->counters().global_samples, checkpoint.writer, checkpoint.number(), branches});
  };
  checkpointer.emplace(*sharded, checkpoints::Checkpointer::Options{
                                     .lineage = lineage,
                                     .engine_number = number,
                                     .log = log,
                                     .on_latest = [this] { reporter->monitors().note_save(); },
                                     .on_resume = on_resume});
  optimizers.emplace(specs, *model, sharded->shards(), log);
  optimizers->compare(ranks.order().all_gather("the hyperparameters", optimizers->digest()));
  malloc_trim(0);  // The model's first copy may lie in the heap, which would keep it.
  if (settings().zero.auto_placement) {
    placement.emplace(*sharded, *optimizers, settings().zero.spare_device_memory, log);
  } else {
    check_memory(settings(), sharding, *optimizers);
  }
  sharded->hook_gradients(
      [&all = *optimizers](size_t index) { return all.group_of(index).has_value(); },
      [&all = *optimizers](size_t index) { all.require_fused(index); });
  max_norm.emplace(*model, ranks);
  build_step(monitored);

  // The program's own states come last, since loading one may use the engine.
  for (checkpoints::Checkpointable* part : std::initializer_list<checkpoints::Checkpointable*>{
           &saved_model.emplace(*model, *sharded), &*scaler, &*step, &*optimizers, &*accumulator,
           &averages.emplace(*calls, *model, *sharded), &program_state.emplace(ranks, device)}) {
    checkpointer->add(*part);
  }
}

// Reads and checks all that it can without changing the model.
std::vector<optim::OptimizerSpec> Engine::Impl::examine(const ModulePtr& module,
                                                        const Config& config,
                                                        const EngineOptions& options) {
  if (in_trial()) trial.emplace(config, ranks.rank(), log);
  resolved = config::resolve(
      trial ? trial->config() : config,
      optim::resolve_options(options, ranks.size(),
                             static_cast<int>(ranks.transport().machines().members_of(0).size())));
  for (const config::Remark& remark : resolved.remarks) log(remark.level, remark.text);
  compare_configs(ranks, resolved.config);
  checkpoints::refuse_node_local_storage(resolved.config, ranks);
  for (const ModelTensor& parameter : model.emplace(module, options.modules).parameters()) {
    if (!zero::GradientHooks::is_hooked(parameter.tensor)) continue;
    throw UsageError("\"" + parameter.name() +
                     "\" already belongs to an engine; destroy that one first, or give one engine "
                     "several optimizers");
  }
  std::vector<optim::OptimizerSpec> specs =
      optim::specify_optimizers(settings(), options, *model, log);
  compare_setups(ranks, *model, specs, device, log);
  adopt_fp64(*model, resolved.settings.precision, log);
  model_dtype = main_dtype(*model, settings().precision);
  for (optim::OptimizerSpec& spec : specs) compare_once_built(ranks, spec);
  return specs;
}

// Returns whether rank 0 has any. The other ranks then owe it their losses.
bool Engine::Impl::open_monitors(const EngineOptions& options,
                                 const checkpoints::Lineage& lineage) {
  monitor::Monitors monitors;
  if (ranks.rank() == 0 && !trial) {
    monitors = monitor::Monitors(settings().monitors, options.monitors, log, lineage.writer);
  }
  reporter.emplace(settings(), std::move(monitors), log);
  return ranks.order().all_gather("the monitors", reporter->monitors().size())[0] > 0;
}

void Engine::Impl::shard(const ShardingPlan& sharding, const InitialWeights& values,
                         const WeightSink& on_weights) {
  offload::OffloadOptions offload = sharding.offload;
  if (!settings().trace_path.empty() && !trial) {
    trace.emplace(settings().trace_path, ranks.rank(), ranks.size());
    offload.spans = [&file = *trace](const offload::Span& span) { file.add(span); };
  }
  ranks.order().run_collectives("the connection of the devices",
                                [&] { sharded.emplace(ranks, sharding.plan, offload); });
  std::optional<at::ScalarType> buffer_dtype;
  if (const auto dtype = settings().precision.buffers) buffer_dtype = scalar_type(*dtype);
  model->place_buffers(values, ranks, sharding.plan.device, buffer_dtype);
  sharded->take_over(
      sharding.parameters, sharding.units,
      [&](const zero::Parameter& each) { return values.of(model->parameters()[each.index]); },
      weight_observer(trace ? &*trace : nullptr, on_weights, log));
}

void Engine::Impl::build_step(bool monitored) {
  std::optional<at::ScalarType> autocast;
  if (const auto dtype = settings().precision.autocast) autocast = scalar_type(*dtype);
  scaler.emplace(settings().precision, log);
  accumulator.emplace(settings().batch, resolved.config, *model, *sharded, *scaler,
                      /*keeps_losses=*/monitored || settings().monitors.steps_per_print > 0);
  timer.emplace(sharded->plan().device, settings().monitors.wall_clock_breakdown);
  forward.emplace(*calls, *model, *sharded, *timer, world, autocast);
  backward.emplace(*calls, *model, *sharded, *optimizers, *accumulator, *scaler, *timer);
  const auto on_boundary = [this](const monitor::StepMetrics& metrics) {
    if (trace) {
      trace->add(sharded->context().tracker().report());
      trace->flush();
    }
    if (trial) trial->note_boundary(metrics, *sharded);
    reporter->report(metrics);
  };
  const auto before_update = [this](std::span<const int32_t> order) {
    if (placement) placement->revise(order, accumulator->batch().accumulation > 1);
  };
  step.emplace(TrainStep::Parts{*calls, *model, *sharded, *optimizers, *accumulator, *scaler,
                                *checkpointer, *timer},
               log, TrainStep::Callbacks{before_update, on_boundary});
}

void Engine::Impl::hand_back() {
  ranks.order().call({.name = "Engine::destroy"}, [&] {
    checkpointer->wait();
    calls->adopt_moved();
    sharded->prepare_hand_back();
    model->statistics().restore_if_not_finite();
    calls->enter(EngineState::handing_back);
    explaining([&] { sharded->hand_back(); });
  });
}

void Engine::Impl::carry_out(const checkpoints::LoadPlan& plan) {
  model->require_known_parameters();
  plan.agree(*sharded);
  calls->enter(EngineState::loading);
  plan.carry_out(*sharded);
  model->statistics().accept();
  calls->enter(EngineState::ready);
}

void Engine::Impl::change_state(const std::string& name, const std::vector<std::string>& patterns,
                                const std::function<void(const std::vector<size_t>&)>& change) {
  calls->require_between_steps("Engine::" + name);
  calls->on_shards(name, [&] {
    const std::vector<size_t> chosen = model->select("Engine::" + name, patterns);
    ranks.order().barrier("the state of " + c10::Join(", ", patterns));
    change(chosen);
  });
}

// Lifetime

Engine Engine::initialize(const ModulePtr& model, const Config& config,
                          const EngineOptions& options) {
  auto impl = zero::make_for_this_process<Impl>(
      options.world ? *options.world : World::from_environment(), options.log);
  const auto count_deferred = [&] {
    return model ? std::ranges::count_if(model->parameters(), deferred::is_deferred) : 0;
  };
  bool built_whole = true;  // On every rank, since all must hand the model back or none.
  Undo undo;
  try {
    impl->ranks.order().call({.name = "Engine::initialize"}, count_deferred, [&](const auto& all) {
      built_whole = std::ranges::max(all) == 0;
      impl->explaining([&] { impl->assemble(model, config, options, undo); });
    });
  } catch (...) {
    undo.restore();
    // A refused optimizer should not cost the user the model. A deferred one may not fit whole.
    try {
      if (impl->checkpointer && built_whole) impl->hand_back();
    } catch (const PeerError&) {
      // The first failure is the one to throw.
    }
    throw;
  }
  for (optim::EngineOptimizer& each : impl->optimizers->all()) each.state().take_over();
  impl->log(LogLevel::info, impl->optimizers->description());
  return Engine(std::move(impl));
}

Engine::Engine(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Engine::Impl& Engine::impl() const {
  if (!impl_) throw UsageError("this engine was destroyed or moved from; initialize a new one");
  return *impl_;
}

std::shared_ptr<EmaWeights> Engine::averages() const { return {impl_, &*impl().averages}; }

void Engine::destroy() {
  impl().calls->require_between_steps("Engine::destroy");
  if (impl().forward->is_running()) {
    throw UsageError("Engine::destroy cannot run inside forward; call it after that has returned");
  }
  impl().hand_back();
  impl_.reset();
}

// The training loop

at::Tensor Engine::to_device(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  return impl().explaining([&] { return offload::upload(tensor, device(), tensor.scalar_type()); });
}

at::Tensor Engine::as_input(const at::Tensor& input) const {
  if (!input.defined()) return input;
  if (impl().trial) impl().trial->note_input(input);
  const bool casts = impl().settings().precision.cast_inputs && input.is_floating_point();
  return impl().explaining(
      [&] { return offload::upload(input, device(), casts ? dtype() : input.scalar_type()); });
}

void Engine::run_forward(const std::function<void()>& fn) {
  impl().explaining([&] { impl().forward->run(fn); });
}

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  Impl& parts = impl();
  parts.backward->run(loss, options);
  if (parts.placement) parts.placement->measure();
  if (parts.trial) parts.trial->note_backward(options.weight);
}

StepResult Engine::step() { return impl().step->run(); }

double Engine::step(const std::function<void()>& closure) {
  if (!closure) throw UsageError("Engine::step: the closure is empty; give one, or call step()");
  // The closure may assign to the engine.
  const std::shared_ptr<Impl> alive = impl_;
  return impl().step->run(closure);
}

void Engine::wait_for_update() { impl().sharded->updater().wait(); }

void Engine::zero_grad() {
  impl().calls->require_between_calls("Engine::zero_grad");
  impl().accumulator->discard();
  impl().model->statistics().restore_if_not_finite();
}

bool Engine::is_gradient_accumulation_boundary() const { return impl().accumulator->at_boundary(); }
void Engine::close_accumulation_window() { impl().accumulator->close(); }

void Engine::set_gradient_accumulation_boundary(std::optional<bool> boundary) {
  impl().accumulator->force_boundary(boundary);
}

void Engine::set_train_batch_size(int64_t size) { impl().accumulator->set_batch_size(size); }

void Engine::set_train_micro_batch_size(int64_t size) {
  impl().accumulator->set_micro_batch_size(size);
}

// Optimizers and freezing

std::shared_ptr<torch::optim::Optimizer> Engine::optimizer(const std::string& name) const {
  return impl().optimizers->named(name).object();
}

void Engine::set_scheduler(const SchedulerSource& scheduler, const std::string& name) {
  impl().optimizers->named(name).scheduling().attach(scheduler);
}

void Engine::step_scheduler(double metric, const std::string& name) {
  impl().calls->run({.name = "step_scheduler"}, [&] {
    optim::EngineOptimizer& engine_optimizer = impl().optimizers->named(name);
    engine_optimizer.scheduling().step_plateau(world().all_reduce(metric, ReduceOp::mean));
  });
}

void Engine::add_parameter_group(const ParameterGroup& group, const std::string& name) {
  if (impl().calls->in_closure())
    impl().calls->require_between_steps("Engine::add_parameter_group");
  impl().optimizers->add_group(group, name);
}

void Engine::freeze(const std::vector<std::string>& patterns, const FreezeOptions& options) {
  Model& model = *impl().model;
  model.freeze(model.select("Engine::freeze", patterns), options.until_update);
  model.unfreeze_due(impl().step->applied_updates());
}

void Engine::unfreeze(const std::vector<std::string>& patterns) {
  Model& model = *impl().model;
  model.unfreeze(model.select("Engine::unfreeze", patterns));
}

std::vector<ParameterInfo> Engine::parameter_table() const { return impl().optimizers->table(); }

StateDict Engine::get_optimizer_state(const std::string& name) {
  StateDict state;
  impl().calls->on_shards("get_optimizer_state", [&] {
    state = impl().optimizers->read_state(impl().whole_tensors().agree_on(name).index);
  });
  return state;
}

void Engine::reset_optimizer_state(const std::vector<std::string>& patterns) {
  impl().change_state("reset_optimizer_state", patterns,
                      [&](const auto& chosen) { impl().optimizers->reset_state(chosen); });
}

void Engine::set_optimizer_state(const std::vector<std::string>& patterns, const StateDict& state) {
  impl().change_state("set_optimizer_state", patterns,
                      [&](const auto& chosen) { impl().optimizers->set_state(chosen, state); });
}

// Whole tensors

StateDict Engine::state_dict(const StateDictOptions& options) {
  StateDict state;
  impl().calls->on_model("state_dict", [&] {
    state = impl().whole_tensors().state_dict(options, [](zero::Unit& unit, zero::Range part) {
      return unit.read_values(part, at::kCPU);
    });
  });
  return state;
}

at::Tensor Engine::get_parameter(const std::string& name) {
  at::Tensor value;
  impl().calls->on_shards("get_parameter",
                          [&] { value = impl().whole_tensors().get_parameter(name); });
  return value;
}

void Engine::set_parameter(const std::string& name, const at::Tensor& value) {
  impl().calls->require_between_calls("Engine::set_parameter");
  impl().calls->on_shards("set_parameter",
                          [&] { impl().whole_tensors().set_parameter(name, value); });
}

at::Tensor Engine::get_gradient(const std::string& name) {
  impl().calls->require_between_calls("Engine::get_gradient");
  const double scale = impl().accumulator->mean_factor().value_or(0) / loss_scale();
  at::Tensor gradient;
  impl().calls->on_shards("get_gradient", [&] {
    impl().accumulator->require_stored_gradients();
    gradient = impl().whole_tensors().get_gradient(name, scale);
  });
  return gradient;
}

void Engine::with_gathered(const std::vector<std::string>& patterns,
                           const std::function<void()>& fn) {
  Impl& parts = impl();
  parts.calls->on_shards("with_gathered",
                         [&] { parts.whole_tensors().with_gathered(patterns, fn); });
  if (!parts.ranks.order().in_call()) parts.sharded->gatherer().trim();
}

// Checkpoints and weight files

std::filesystem::path Engine::save_checkpoint(const std::filesystem::path& folder,
                                              const SaveOptions& options) {
  Impl& parts = impl();
  parts.calls->require_between_steps("Engine::save_checkpoint");
  const std::string tag =
      options.tag.empty() ? c10::str("global_step", global_steps()) : options.tag;
  if (parts.trial) return folder / tag;
  checkpoints::Checkpointer::PlannedSave save;
  parts.calls->on_model("save_checkpoint",
                        [&] { save = parts.checkpointer->plan_save(folder, tag, options); });
  return folder / parts.checkpointer->write(std::move(save));
}

void Engine::wait_for_checkpoint() { impl().checkpointer->wait(); }

std::optional<LoadReport> Engine::load_checkpoint(const std::filesystem::path& folder,
                                                  const LoadOptions& options) {
  Impl& parts = impl();
  CallRunner& calls = *parts.calls;
  calls.require_between_steps("Engine::load_checkpoint");
  // A whole checkpoint mends an engine that a failed step or load has left half changed.
  EngineState unless_loaded = calls.state();
  if (!options.load_module_only && options.load_optimizer_states) calls.mend();
  const auto restore = c10::make_scope_exit([&] {
    if (calls.state() == EngineState::ready) calls.enter(unless_loaded);
  });
  std::optional<LoadReport> report;
  calls.on_shards("load_checkpoint", [&] {
    report = parts.checkpointer->load(folder, options, [&](const checkpoints::LoadPlan& plan) {
      parts.carry_out(plan);
      unless_loaded = EngineState::ready;
    });
  });
  return report;
}

void Engine::register_state(const std::string& name, Stateful state) {
  impl().program_state->add(name, std::move(state));
}

LoadReport Engine::load_weights(const std::filesystem::path& path, const WeightOptions& options) {
  Impl& parts = impl();
  parts.calls->require_between_steps("Engine::load_weights");
  LoadReport report;
  parts.calls->on_shards("load_weights", [&] {
    parts.checkpointer->wait();
    report =
        tessera::load_weights(*parts.saved_model, parts.ranks.order(), path, options, parts.log,
                              [&](const checkpoints::LoadPlan& plan) { parts.carry_out(plan); });
  });
  return report;
}

void Engine::save_16bit_model(const std::filesystem::path& path,
                              std::optional<at::ScalarType> dtype) {
  Impl& parts = impl();
  if (parts.trial) return;
  parts.calls->on_model("save_16bit_model", [&] {
    save_weights(*parts.model, *parts.sharded, path, dtype, this->dtype());
  });
}

// Queries

void Engine::record(const std::string& name, double value) {
  impl().reporter->record({name, value, global_samples(), global_steps()});
}

int64_t Engine::train_micro_batch_size_per_gpu() const {
  if (impl().trial) impl().trial->note_micro_batch_read();
  return impl().accumulator->batch().micro;
}

std::vector<double> Engine::get_lr(const std::string& name) const {
  return impl().optimizers->of_each_group(name, optim::rate_of);
}

std::vector<double> Engine::get_mom(const std::string& name) const {
  return impl().optimizers->of_each_group(name, optim::momentum_of);
}

double Engine::get_global_grad_norm(const std::string& name) const {
  return impl().optimizers->named(name).norm;
}

int64_t Engine::gradient_accumulation_steps() const {
  return impl().accumulator->batch().accumulation;
}

const Config& Engine::config() const { return impl().resolved.config; }
int Engine::rank() const { return world().rank(); }
int Engine::local_rank() const { return world().local_rank(); }
int Engine::world_size() const { return world().size(); }
const World& Engine::world() const { return impl().world; }
at::Device Engine::device() const { return impl().device; }
at::ScalarType Engine::dtype() const { return impl().model_dtype; }
std::shared_ptr<torch::nn::Module> Engine::module() const { return impl().model->root(); }
MemoryReport Engine::memory() const { return impl().sharded->context().tracker().report(); }
double Engine::loss_scale() const { return impl().scaler->scale(); }
bool Engine::was_step_applied() const { return impl().step->counters().last_applied; }
int64_t Engine::global_steps() const { return impl().step->counters().global_steps; }
int64_t Engine::global_samples() const { return impl().step->counters().global_samples; }
int64_t Engine::micro_steps() const { return impl().step->counters().micro_steps; }
int64_t Engine::skipped_steps() const { return impl().scaler->skipped_steps(); }
int64_t Engine::train_batch_size() const { return impl().accumulator->batch().global; }
int Engine::zero_optimization_stage() const { return impl().settings().zero.stage; }
bool Engine::fp16_enabled() const { return dtype() == at::kHalf; }
bool Engine::bfloat16_enabled() const { return dtype() == at::kBFloat16; }

}  // namespace tessera
