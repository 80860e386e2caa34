#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <thread>

// What the test's process holds of the system's.
namespace tessera::testing {

inline int64_t descriptor_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

inline int64_t socket_count() {
  return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/fd"),
                               [](const auto& each) { return each.is_socket(); });
}

/// This may include threads that are ending: the kernel lists one for a while after it is joined,
/// and nothing joins the OpenMP workers that it had.
inline int64_t thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

/// How many more threads there are than `count`, once those that are ending have had time to go.
inline int64_t threads_beyond(int64_t count) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (thread_count() > count && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return std::max<int64_t>(thread_count() - count, 0);
}

}  // namespace tessera::testing
