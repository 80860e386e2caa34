#pragma once

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include "tests/engine/harness/reference.h"

// Ranks as forks of the test's process, which start in milliseconds. That process must never use
// LibTorch itself, whose threads a fork would lack.
namespace tessera::testing {

/// A `T` that forks share with their parent.
template <class T>
std::shared_ptr<T> shared_with_forks() {
  void* memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return {new (memory) T(), [](T* value) { munmap(value, sizeof(T)); }};
}

class Forks {
 public:
  /// How a rank ends when it loses another.
  static constexpr int kLostAPeer = 3;

  /// Ranks take themselves to be on those `machines`, if any are given.
  Forks(int ranks, const std::function<void(const World&)>& body, const WorldOptions& options = {},
        const std::vector<int>& machines = {}) {
    start(ranks, [&](int rank) {
      if (!machines.empty())
        setenv("TESSERA_MACHINE", std::to_string(machines.at(rank)).c_str(), 1);
      const auto from_first = [&](void* data, size_t size) { broadcast(rank, data, size); };
      body(World::from_broadcast(rank, ranks, from_first, options));
    });
  }

  /// Ranks that have torchrun's variables, and connect by themselves.
  Forks(int ranks, int port, const std::function<void()>& body) {
    start(ranks, [&](int rank) {
      for (const auto& [name, value] : {std::pair("RANK", rank), std::pair("WORLD_SIZE", ranks),
                                        std::pair("MASTER_PORT", port)}) {
        setenv(name, std::to_string(value).c_str(), 1);
      }
      // If rank 0 does not listen yet, c10d is slow to try again.
      if (rank != 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
      body();
    });
  }

  void kill_rank(int rank) const { kill(processes_.at(rank), SIGKILL); }

  /// Each rank's exit status, or 128 plus its signal.
  std::vector<int> wait() const {
    std::vector<int> statuses;
    for (const pid_t process : processes_) {
      int status = 0;
      waitpid(process, &status, 0);
      statuses.push_back(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
    }
    return statuses;
  }

 private:
  struct Mailbox {
    std::array<char, 4096> bytes;
    std::atomic<bool> full;
  };

  static int failures() {
    return ::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
  }

  void broadcast(int rank, void* data, size_t size) const {
    if (rank == 0) std::memcpy(mailbox_->bytes.data(), data, size);
    if (rank == 0) mailbox_->full = true;
    while (!mailbox_->full) std::this_thread::yield();
    std::memcpy(data, mailbox_->bytes.data(), size);
  }

  void start(int ranks, const std::function<void(int rank)>& body) {
    std::fflush(nullptr);
    for (int rank = 0; rank < ranks; ++rank) {
      if (processes_.emplace_back(fork()) == 0) _exit(run([&] { body(rank); }));
    }
  }

  int run(const std::function<void()>& body) const {
    constexpr unsigned kSecondsAllowed = 120;
    alarm(kSecondsAllowed);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("TMPDIR", scratch_.path().c_str(), 1);
    at::set_num_threads(1);
    const int inherited = failures();
    int status = 0;
    try {
      body();
    } catch (const PeerError&) {
      status = kLostAPeer;
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    return failures() > inherited ? 1 : status;
  }

  std::shared_ptr<Mailbox> mailbox_ = shared_with_forks<Mailbox>();
  TemporaryFolder scratch_;  ///< A fork ends without destroying its statics, folders included.
  std::vector<pid_t> processes_;
};

}  // namespace tessera::testing
