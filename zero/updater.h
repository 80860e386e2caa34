#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "zero/comm/process_end.h"
#include "zero/pending_weights.h"
#include "zero/update_pass.h"

// Note [The overlapped update]
// The norm is known only after backward, so an update that clips exactly cannot start earlier. What
// is left to hide behind is the next forward. A worker therefore takes the units whose state is
// offloaded, in the order in which forward needs them, and `step` returns. Such a unit is
// *pending*:
// - If it is sharded, its next all-gather follows its update, at its usual place in the schedule.
// - Otherwise its all-gather is queued at once, behind its update, and `PendingWeights` guards it.
// The workers end with a control exchange of their own, in which a rank hears of another's failure
// even while its caller waits for a GPU that is stalled on that rank's all-gather.
//
// Every collective call of the engine but `forward` first ends the update with `wait`. The
// arithmetic and its inputs are those of an update inside `step`, and so are the results.
namespace tessera::zero {

/// Runs the fused update, and publishes the new weights. See Note [The overlapped update].
class Updater {
 public:
  /// Collective.
  explicit Updater(Shards& shards)
      : shards_(shards),
        tag_(shards.ranks().transport(), shards.ranks().next_tag()),
        pending_weights_(shards.ranks().transport()) {}

  /// For `CollectiveOrder::run_agreed`, as its last collective. Updates the parameters that have an
  /// assignment. `order` has the index of each unit once, and is the same on all ranks.
  void update(Assignments assignments, std::span<const int32_t> order);

  /// Ends a pending update. If that has failed on any rank it throws the cause, once, and the world
  /// has ended.
  void wait();
  /// The same where nothing may be thrown. Call it before the shards are destroyed.
  void wait_or_warn() noexcept;
  /// Makes this thread's operators wait for the pending weights that they use.
  void watch() const { pending_weights_.watch(); }

  /// Whether a pending update has failed, and may have left the weights half updated.
  bool has_failed() const { return failed_; }
  /// Unless `wait` has yet to throw it.
  void forget_failure() {
    if (pending_.empty()) failed_ = false;
  }

 private:
  bool overlaps(const Unit& unit) const;
  void hand_over(std::vector<Unit*> units, const std::shared_ptr<UpdatePass>& pass);
  offload::Event run_on_worker(std::function<void()> work, std::vector<offload::Event> after = {});

  Shards& shards_;
  OwnTag tag_;
  std::vector<Unit*> pending_;
  PendingWeights pending_weights_;
  std::atomic<bool> failed_ = false;
  std::optional<offload::Stream> worker_;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace tessera::zero
