#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "engine/checkpoint/checkpointable.h"
#include "engine/step/call_runner.h"

namespace tessera {

/// One `Ema`'s values, sharded and placed like optimizer state.
struct Average {
  std::map<const zero::Unit*, std::shared_ptr<offload::Array>> arrays;
};

/// The work behind an engine's `Ema` objects. Each function is the collective call of `Ema` that
/// has its name.
class EmaWeights final : public checkpoints::Checkpointable {
 public:
  EmaWeights(CallRunner& calls, Model& model, zero::ShardedModel& sharded)
      : calls_(calls), model_(model), sharded_(sharded) {}

  /// Starts from the present weights. Checkpoints hold it for as long as it lives. `check` may
  /// throw.
  std::shared_ptr<Average> add(const std::string& name, const std::function<void()>& check);
  void update(Average& average, double decay);
  void with_weights(Average& average, const std::function<void()>& fn);
  StateDict state_dict(Average& average, const StateDictOptions& options);

  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;

 private:
  using Visit = std::function<void(zero::Unit&, offload::Array&, zero::Range, at::Device)>;

  /// For each chunk that this rank owns, with the device that updates it.
  void each_chunk(Average& average, const Visit& visit);

  CallRunner& calls_;
  Model& model_;
  zero::ShardedModel& sharded_;
  std::map<std::string, std::weak_ptr<Average>> named_;
};

}  // namespace tessera
