#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>

#include "offload/cpu_caching_allocator.h"
#include "zero/gatherer.h"
#include "zero/gradient_hooks.h"
#include "zero/reducer.h"
#include "zero/replicas.h"
#include "zero/shards.h"
#include "zero/updater.h"

namespace tessera::zero {

/// A model's parameters under ZeRO: their units and memory, the hooks that take their gradients,
/// and the collectives that reduce those and gather the weights. It knows parameters by their
/// indices.
class ShardedModel {
 public:
  /// For `CollectiveOrder::run_collectives`. It has no parameters until `take_over`.
  ShardedModel(Ranks& ranks, const Plan& plan, offload::OffloadOptions options);
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;
  ~ShardedModel();

  /// Inside a collective call. Moves the parameters into units, with rank 0's values, and returns
  /// once every rank has.
  void take_over(std::span<const ParameterSpec> specs, std::span<const PlannedUnit> units,
                 const Shards::Source& source, WeightSink on_weights);
  /// From now on, the reducer gets the gradients of the parameters that `trains` accepts.
  /// `check_sparse` throws for one whose gradient may not be sparse.
  void hook_gradients(std::function<bool(size_t)> trains, std::function<void(size_t)> check_sparse);
  /// Inside a collective call. Throws unless `hand_back` would give every rank the same weights.
  void prepare_hand_back();
  /// Inside a collective call. Frees all state, and gives every parameter whole weights of its own.
  void hand_back();

  /// Inside a collective call. Runs `work` with operators gathering the sharded weights that they
  /// use, and then ends a pending update.
  void forward(const std::function<void()>& work);
  /// The same for autograd, between `Reducer::begin` and `Reducer::end`.
  void backward(const at::Tensor& loss, bool retain_graph);

  /// Ends a pending update, releases gathered weights, and orders what the caller issues next after
  /// all collectives so far. Call it before the shards are read or written.
  void wait();
  /// Takes in parameters that `set_data` or `torch::load` gave other memory.
  void adopt_moved();
  /// Inside a collective call. Sends all owned weights to the ranks that keep a copy of them.
  void all_gather_weights(const std::string& place);

  Ranks& ranks() const { return shards_.ranks(); }
  CollectiveOrder& order() const { return ranks().order(); }
  const Plan& plan() const { return shards_.plan(); }
  offload::OffloadContext& context() { return context_; }
  /// Null unless the CPU computes, and keeps its freed memory.
  const offload::CpuCachingAllocator* cpu_allocator() const {
    return cpu_allocator_ ? &*cpu_allocator_ : nullptr;
  }
  std::deque<Parameter>& parameters() { return shards_.parameters(); }
  std::deque<Unit>& units() { return shards_.units(); }
  Shards& shards() { return shards_; }
  Gatherer& gatherer() { return *gatherer_; }
  Reducer& reducer() { return *reducer_; }
  Updater& updater() { return updater_; }
  Replicas& replicas() { return *replicas_; }
  GradientHooks& hooks() { return *hooks_; }

 private:
  std::optional<offload::CpuCachingAllocator> cpu_allocator_;
  offload::OffloadContext context_;
  Shards shards_;
  Updater updater_{shards_};
  std::optional<Gatherer> gatherer_;
  std::optional<Reducer> reducer_;
  std::optional<Replicas> replicas_;
  std::optional<GradientHooks> hooks_;
};

}  // namespace tessera::zero
