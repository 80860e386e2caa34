#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/checkpoint/checkpointable.h"
#include "engine/checkpoint/claims.h"
#include "engine/checkpoint/lineage.h"
#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"

namespace tessera::checkpoints {

/// An engine's checkpoint files, and the save that is under way. What goes into them is up to the
/// `Checkpointable` parts that it is given.
class Checkpointer {
 public:
  struct Options {
    Lineage lineage;
    int64_t engine_number = 0;  ///< Among those of its world.
    LogSink log;
    /// On rank 0, from any thread, once a save has become the latest.
    std::function<void()> on_latest;
    /// On rank 0, after a resume. `branches` says that the checkpoint was not the end of its run.
    std::function<void(const Lineage& checkpoint, bool branches)> on_resume;
  };

  /// A save whose contents all ranks have agreed on.
  struct PlannedSave {
    Destination destination;
    std::shared_ptr<SavePlan> plan;
    bool in_background = false;
  };

  Checkpointer(zero::ShardedModel& sharded, Options options);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  /// Waits for a save, and warns if it failed.
  ~Checkpointer();

  /// A load changes the parts in the order in which they were added.
  void add(Checkpointable& part) { parts_.push_back(&part); }

  /// Inside a collective call. `tag` is that of the options, or else the default.
  PlannedSave plan_save(const fs::path& folder, const std::string& tag, const SaveOptions& options);
  /// Collective, after that call. Returns the tag that the checkpoint has got.
  std::string write(PlannedSave save);
  /// Waits for an asynchronous save, and throws once if it failed.
  void wait();
  /// Whether one has ended and has not been waited for.
  bool has_ended_save() const;

  /// Inside a collective call. Has every part plan its load, and hands the plan to `carry_out`.
  /// Returns nothing if the folder has no checkpoint.
  std::optional<LoadReport> load(const fs::path& folder, const LoadOptions& options,
                                 const std::function<void(const LoadPlan&)>& carry_out);

 private:
  zero::ShardedModel& sharded_;
  Options options_;
  zero::OwnTag lane_;
  std::vector<Checkpointable*> parts_;
  std::future<void> saving_;
};

}  // namespace tessera::checkpoints
