#pragma once

#include <chrono>

#include "engine/files/file.h"

namespace tessera::files {

/// Keeps other locks on an open file or folder waiting while it lives. Some network file systems
/// have no locks, and there it does nothing.
class Lock {
 public:
  Lock(Descriptor file, std::chrono::milliseconds patience);
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  /// Whether another held it for longer than `patience`.
  bool timed_out() const { return timed_out_; }

 private:
  Descriptor file_;
  bool timed_out_ = false;
};

}  // namespace tessera::files
