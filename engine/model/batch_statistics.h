#pragma once

#include <vector>

#include "engine/model/module_tree.h"
#include "zero/comm/ranks.h"

namespace tessera {

/// The running statistics of a model's norms. A forward changes them before anyone knows whether
/// its batch is any good, so they are put back if the batch is dropped or made them non-finite.
/// Nothing here waits for the device.
class BatchStatistics {
 public:
  /// Starts anew if the modules have other statistics now, as after `replace_module`.
  void follow(const ModuleTree& modules);

  /// Before a forward that may change them.
  void begin_batch();
  /// After its backward.
  void end_batch(bool dropped);
  /// Puts them back if a batch since the last call has made them non-finite.
  void restore_if_not_finite();
  /// Takes them as they are, as after a load.
  void accept();

  /// Of what `average` sends, which must be the same on all ranks.
  std::vector<int64_t> sizes() const;
  /// For `CollectiveOrder::run_agreed`. Mends them, and sets means and variances to their mean over
  /// the ranks that `count` and have finite ones.
  void average(zero::Ranks& ranks, bool count);

 private:
  /// Tensors of one kind, with two flat copies and the views of those.
  struct Group {
    bool fits() const;
    void allocate();
    std::vector<at::Tensor> aliases() const;

    /// They hold all ranks' batches, so this rank's being dropped does not undo them.
    bool synchronised = false;
    bool counters = false;
    std::vector<at::Tensor> tensors = {};
    at::Tensor kept = {};
    at::Tensor present = {};
    std::vector<at::Tensor> kept_views = {};
    std::vector<at::Tensor> present_views = {};
  };

  void settle(bool undo);

  std::vector<Group> groups_;
  bool unchecked_ = false;
  bool undoable_ = false;  ///< The last forward has had no backward yet.
};

}  // namespace tessera
