#pragma once

#include <memory>
#include <vector>

#include "zero/unit.h"

namespace tessera::zero {

class HostTransport;
struct OperatorCall;

/// Keeps unsharded weights from being used while their update is pending. Their storages are
/// vacant, so nothing can read them stale. An operator waits for the units of its arguments and
/// gives them their memory back; any other access throws, and names the weight.
class PendingWeights {
 public:
  explicit PendingWeights(HostTransport& transport);
  PendingWeights(const PendingWeights&) = delete;
  PendingWeights& operator=(const PendingWeights&) = delete;
  ~PendingWeights();

  /// Its whole weights are right once `ready` has passed.
  void hide(Unit& unit, offload::Event ready);
  /// Makes this thread's operators wait, if anything is hidden.
  void watch() const;
  /// The caller has waited for them.
  void show_all();

 private:
  struct Entry;
  struct Registry;

  static Registry& registry();
  static bool on_operator(const OperatorCall& call);

  HostTransport& transport_;
  std::vector<std::shared_ptr<Entry>> entries_;
};

}  // namespace tessera::zero
