#include "zero/comm/process_end.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace tessera::zero {
namespace {

struct ExitHooks {
  std::mutex mutex;
  std::vector<ExitHook*> live;
  /// That of the newest hook. In a child, the mutex may be held by a thread that is not there.
  std::atomic<pid_t> process = 0;
};

ExitHooks& exit_hooks() {
  static auto* const all = new ExitHooks;  // A hook in a global outlives every static.
  return *all;
}

}  // namespace

ExitHook::ExitHook(std::function<void()> work) : work_(std::move(work)) {
  const std::lock_guard lock(exit_hooks().mutex);
  exit_hooks().live.push_back(this);
  exit_hooks().process = process_;
  std::atexit(run_all);
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(exit_hooks().mutex);
  std::erase(exit_hooks().live, this);
}

void ExitHook::run_all() {
  if (exit_hooks().process != getpid()) return;
  const std::lock_guard lock(exit_hooks().mutex);
  const std::vector<ExitHook*> live = std::exchange(exit_hooks().live, {});
  for (auto hook = live.rbegin(); hook != live.rend(); ++hook) {
    if ((*hook)->process_ == getpid()) (*hook)->work_();
  }
}

}  // namespace tessera::zero
