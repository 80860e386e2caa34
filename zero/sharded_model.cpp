#include "zero/sharded_model.h"

#include <algorithm>
#include <utility>

#include "zero/intercept/intercept.h"

namespace tessera::zero {

ShardedModel::ShardedModel(Ranks& ranks, const Plan& plan, offload::OffloadOptions options)
    : context_(std::move(options)), shards_(ranks, plan, context_) {
  if (plan.device.is_cpu() && plan.caches_cpu_memory) cpu_allocator_.emplace();
  context_.tracker().count(MemoryKind::buffers, MemoryTier::host, ranks.transport().buffer_bytes());
}

ShardedModel::~ShardedModel() {
  updater_.wait_or_warn();
  context_.drain();
}

void ShardedModel::take_over(std::span<const ParameterSpec> specs,
                             std::span<const PlannedUnit> units, const Shards::Source& source,
                             WeightSink on_weights) {
  shards_.fill(specs, units, source);
  gatherer_.emplace(shards_, std::move(on_weights));
  reducer_.emplace(shards_);
  replicas_.emplace(shards_);
  order().barrier("the optimizers");
}

void ShardedModel::hook_gradients(std::function<bool(size_t)> trains,
                                  std::function<void(size_t)> check_sparse) {
  hooks_.emplace(
      parameters(),
      [trains = std::move(trains)](const Parameter& each) { return trains(each.index); },
      [this, check = std::move(check_sparse)](const Parameter& each, const at::Tensor& gradient) {
        if (gradient.is_sparse()) check(each.index);
        reducer_->take(each, gradient);
      });
}

void ShardedModel::prepare_hand_back() {
  wait();
  context_.finish();
  std::vector<size_t> sharded;
  for (const Parameter& each : parameters()) {
    if (each.unit->plan().shards_weights) sharded.push_back(each.index);
  }
  replicas_->require_same(sharded);
  order().run_collectives("the end of training", [&] { context_.drain(); });
}

void ShardedModel::hand_back() {
  // Whole weights may need the room.
  gatherer_->trim();
  for (Unit& unit : units()) unit.drop_state();
  for (Unit& unit : units()) {
    if (!unit.plan().shards_weights) continue;
    const at::Tensor whole = context_.tracker().allocate(MemoryKind::weights, plan().device,
                                                         unit.plan().dtype, unit.whole().size());
    order().run_collectives("the weights of " + unit.name(),
                            [&] { shards_.communicator().gather_weights(unit, whole); });
    for (const Parameter* parameter : unit.parameters) parameter->bind(whole);
  }
}

void ShardedModel::forward(const std::function<void()>& work) {
  Gatherer::run(ranks(), Gatherer::Pass::forward, work);
  updater_.wait();
}

void ShardedModel::backward(const at::Tensor& loss, bool retain_graph) {
  Gatherer::run(ranks(), Gatherer::Pass::backward, [&] { hooks_->backward(loss, retain_graph); });
}

void ShardedModel::wait() {
  updater_.wait();
  gatherer_->release_all();
  ranks().stream(plan().device).finish();
}

void ShardedModel::adopt_moved() {
  if (std::ranges::none_of(parameters(), &Parameter::has_moved)) return;
  const PauseInterception pause;
  wait();
  for (Parameter& parameter : parameters()) {
    if (parameter.has_moved()) gatherer_->adopt(parameter);
  }
}

void ShardedModel::all_gather_weights(const std::string& place) {
  order().run_collectives(place, [&] {
    for (Unit& unit : units()) shards_.all_gather_weights(unit);
  });
}

}  // namespace tessera::zero
