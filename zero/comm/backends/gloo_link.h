#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>

#include "zero/comm/backends/link.h"
#include "zero/comm/group.h"
#include "zero/comm/rendezvous.h"

namespace c10d {
class Backend;
}

namespace tessera::zero {

/// A TCP connection from this rank to each other one. Thread-safe.
class GlooLink {
 public:
  /// Collective.
  GlooLink(const Meeting& meeting, const Rendezvous& rendezvous);
  GlooLink(const GlooLink&) = delete;
  GlooLink& operator=(const GlooLink&) = delete;
  ~GlooLink();

  /// Blocks. The tensors are contiguous and on the host. Throws `LinkFailure`.
  void exchange(int tag, PerRank sends, PerRank receives, std::chrono::milliseconds timeout);

  const c10::intrusive_ptr<c10d::Backend>& backend() const { return group_; }

  /// From now on, whoever waits for this rank fails.
  void leave();

 private:
  c10::intrusive_ptr<c10d::Backend> group_;
};

}  // namespace tessera::zero
