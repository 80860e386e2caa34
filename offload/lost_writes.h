#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace tessera::offload {

/// What an array holds. `state` is the weights, and all else that outlasts a step.
enum class Written { gradients, state };

/// A write ends long after the call that queued it, and its failure is thrown only once, by
/// whichever call next joins the transfers. So this remembers which arrays lack what was written to
/// them. Thread-safe.
class LostWrites {
 public:
  /// An array keeps one. Its losses count for as long as that lives.
  using Target = std::shared_ptr<const Written>;

  /// `write`, which counts as lost if it is destroyed before it has succeeded. A stream that has
  /// failed drops its later work without running it.
  std::function<void()> watch(const Target& target, std::function<void()> write);

  bool has(Written what) const;
  void forget(Written what);

 private:
  struct Owed;

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<const Written>> targets_;
};

}  // namespace tessera::offload
