// An engine's lifetime, settings and queries.

#include "tessera/engine.h"

#include <cmath>
#include <utility>

#include "engine/core.h"
#include "engine/planning.h"
#include "tessera/error.h"

namespace tessera {
namespace {

template <class Read>
std::vector<double> of_each_group(EngineCore& core, const std::string& name, const Read& read) {
  std::vector<double> values;
  if (name.empty() && core.optimizers->all().empty()) return values;
  optim::Managed& managed = core.optimizers->named(name);
  managed.scheduling().add_groups();
  for (const auto& group : managed.object()->param_groups()) {
    values.push_back(read(group.options()).value_or(NAN));
  }
  return values;
}

}  // namespace

Engine::Engine(std::shared_ptr<EngineCore> core) : core_(std::move(core)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

EngineCore& Engine::core() const {
  if (!core_) throw UsageError("this engine was destroyed or moved from; initialize a new one");
  return *core_;
}

void Engine::destroy() {
  core().require_between_calls("Engine::destroy");
  if (core().forwards > 0) {
    throw UsageError("Engine::destroy cannot run inside forward; call it after that has returned");
  }
  core().hand_back();
  core_.reset();
}

bool Engine::is_gradient_accumulation_boundary() const { return core().window->at_boundary(); }
void Engine::close_accumulation_window() { core().window->close(); }

void Engine::set_gradient_accumulation_boundary(std::optional<bool> boundary) {
  core().window->force_boundary(boundary);
}

void Engine::set_train_batch_size(int64_t size) {
  core().window->set_batch_size(size);
  core().publish_batch();
}

void Engine::set_train_micro_batch_size(int64_t size) {
  core().window->set_micro_batch_size(size);
  core().publish_batch();
}

std::shared_ptr<torch::optim::Optimizer> Engine::optimizer(const std::string& name) const {
  return core().optimizers->named(name).object();
}

void Engine::set_scheduler(const SchedulerSource& scheduler, const std::string& name) {
  core().optimizers->named(name).scheduling().attach(scheduler);
}

void Engine::step_scheduler(double metric, const std::string& name) {
  core().call({.name = "step_scheduler"}, [&](const zero::Ballots& /*ballots*/) {
    optim::Managed& managed = core().optimizers->named(name);
    managed.scheduling().step_plateau(world().all_reduce(metric, ReduceOp::mean));
  });
}

void Engine::add_parameter_group(const ParameterGroup& group, const std::string& name) {
  core().optimizers->add_group(group, name);
}

void Engine::freeze(const std::vector<std::string>& patterns, const FreezeOptions& options) {
  core().freezer->freeze(core().select("Engine::freeze", patterns), options.until_update);
  core().freezer->thaw(core().counters.applied());
}

void Engine::unfreeze(const std::vector<std::string>& patterns) {
  core().freezer->unfreeze(core().select("Engine::unfreeze", patterns));
}

std::vector<ParameterInfo> Engine::parameter_table() const { return core().optimizers->table(); }

void Engine::record(const std::string& name, double value) { core().reporter.record(name, value); }

const Config& Engine::config() const { return core().resolved.config; }

int64_t Engine::train_micro_batch_size_per_gpu() const {
  core().reporter.note_micro_batch_read();
  return core().window->batch().micro;
}

int Engine::rank() const { return world().rank(); }
int Engine::local_rank() const { return world().local_rank(); }
int Engine::world_size() const { return world().size(); }
const World& Engine::world() const { return core().world; }
at::Device Engine::device() const { return core().shards->plan().device; }
at::ScalarType Engine::dtype() const { return scalar_type(core().settings().precision.weights); }
std::shared_ptr<torch::nn::Module> Engine::module() const { return core().model; }
MemoryReport Engine::memory() const { return core().store->ledger().report(); }

std::vector<double> Engine::get_lr(const std::string& name) const {
  return of_each_group(core(), name, optim::rate_of);
}

std::vector<double> Engine::get_mom(const std::string& name) const {
  return of_each_group(core(), name, optim::momentum_of);
}

double Engine::get_global_grad_norm(const std::string& name) const {
  return core().optimizers->named(name).norm;
}

double Engine::loss_scale() const { return core().scaler->state.scale; }
bool Engine::was_step_applied() const { return core().counters.last_applied; }
int64_t Engine::global_steps() const { return core().counters.global_steps; }
int64_t Engine::global_samples() const { return core().counters.global_samples; }
int64_t Engine::micro_steps() const { return core().counters.micro_steps; }
int64_t Engine::skipped_steps() const { return core().counters.skipped_steps; }
int64_t Engine::train_batch_size() const { return core().window->batch().global; }
int64_t Engine::gradient_accumulation_steps() const { return core().window->batch().accumulation; }
int Engine::zero_optimization_stage() const { return core().settings().zero.stage; }
bool Engine::fp16_enabled() const { return dtype() == at::kHalf; }
bool Engine::bfloat16_enabled() const { return dtype() == at::kBFloat16; }

}  // namespace tessera
