#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <utility>

// For objects that have threads and connections, and may still be there when a process exits.
namespace tessera::zero {

/// Runs `work` if this process exits while the hook lives: before all statics that were made before
/// the hook are destroyed, and so before a driver that is loaded by then goes. The newest hook runs
/// first. A forked child does not run it. It must not throw.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> work);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook();

 private:
  static void run_all();

  std::function<void()> work_;
  pid_t process_ = getpid();
};

/// Like `std::make_shared`, but a forked child never destroys its copy, which has no threads to
/// join, and whose files and connections are the parent's.
template <class T, class... Arguments>
std::shared_ptr<T> make_for_this_process(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [process = getpid()](T* made) {
            if (getpid() == process) delete made;
          }};
}

}  // namespace tessera::zero
