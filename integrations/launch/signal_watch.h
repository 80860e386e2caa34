#pragma once

#include <atomic>
#include <csignal>
#include <map>

namespace tessera {

/// Records SIGINT, SIGTERM and SIGTSTP, which are meant for the ranks, for as long as it lives.
class SignalWatch {
 public:
  SignalWatch() {
    struct sigaction record = {};
    record.sa_handler = [](int number) { pending() = number; };
    record.sa_flags = SA_RESTART;
    for (int number : {SIGINT, SIGTERM, SIGTSTP}) sigaction(number, &record, &previous_[number]);
    // A parent that ignores SIGCHLD passes that on, and exit statuses would then be lost.
    record.sa_handler = SIG_DFL;
    sigaction(SIGCHLD, &record, &previous_[SIGCHLD]);
  }
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch() {
    for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
  }

  /// The signal that came since the last call, or 0.
  static int take() { return pending().exchange(0); }

 private:
  static std::atomic<int>& pending() {
    static std::atomic<int> number = 0;
    return number;
  }

  std::map<int, struct sigaction> previous_;
};

}  // namespace tessera
