#pragma once

#include <set>
#include <string>
#include <vector>

#include "engine/checkpoint/checkpointable.h"
#include "engine/checkpoint/load_plan.h"
#include "engine/model/model.h"

namespace tessera {

/// A model's weights, buffers and freezing, into a checkpoint and out of it.
class SavedModel final : public checkpoints::Checkpointable {
 public:
  SavedModel(Model& model, zero::ShardedModel& sharded) : model_(model), sharded_(sharded) {}

  void save(checkpoints::SavePlan& plan, const SaveOptions& options) override;
  void plan_load(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader,
                 const LoadOptions& options) override;

  struct Matching {
    /// Names the option that allows a tensor to be missing or left over. Null if that is off.
    const char* strictness = nullptr;
    std::set<std::string> excused = {};  ///< Tensors that may be missing all the same.
    std::set<size_t> exact = {};         ///< Parameters that get a master, though they are frozen.
  };
  /// Plans to load the parameters and buffers that `catalogue` has, and reports the others.
  void plan_tensors(checkpoints::LoadPlan& plan, checkpoints::Catalogue catalogue,
                    const Matching& matching);

 private:
  /// Returns the parameters for `Matching::exact`.
  std::set<size_t> plan_freezing(checkpoints::LoadPlan& plan, const checkpoints::Reader& reader);

  Model& model_;
  zero::ShardedModel& sharded_;
};

}  // namespace tessera
