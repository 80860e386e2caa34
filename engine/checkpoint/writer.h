#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/checkpoint/claims.h"
#include "engine/checkpoint/publishing.h"
#include "engine/checkpoint/save_plan.h"
#include "zero/comm/backends/host_transport.h"

namespace tessera::checkpoints {

/// One save. Both steps are collective under the transport's tag `lane`, so any thread may take
/// them, and throw `FileError` on every rank if one fails. See Note [Publishing].
class Writer {
 public:
  /// Settles the tag, and keeps other saves out of the folder from now on.
  Writer(Destination destination, zero::HostTransport& transport, int lane);

  const Claim& claim() const { return claim_; }

  /// Rank 0 calls `on_latest` once the checkpoint has become the latest.
  void write(const SavePlan& plan, const std::function<void()>& on_latest) const;

 private:
  Destination to_;
  zero::HostTransport& transport_;
  int lane_;
  std::unique_ptr<RootLock> lock_;
  Claim claim_;
  int64_t sequence_ = 0;
};

}  // namespace tessera::checkpoints
