#include "engine/files/lock.h"

#include <sys/file.h>

#include <cerrno>
#include <thread>
#include <utility>

namespace tessera::files {

Lock::Lock(Descriptor file, std::chrono::milliseconds patience) : file_(std::move(file)) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    timed_out_ = std::chrono::steady_clock::now() > deadline;
    if (timed_out_) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Closing alone would leave the lock with a child that was forked meanwhile.
Lock::~Lock() { flock(file_.get(), LOCK_UN); }

}  // namespace tessera::files
