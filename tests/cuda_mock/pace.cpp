// With MOCK_PACE, streams take the time that an H100 would, and the host sleeps when it waits.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "tests/cuda_mock/mock.h"

namespace mock {
namespace {

constexpr double kFlopsPerSecond = 450e12;  // What a whole training step sustains.
constexpr double kBusBytesPerSecond = 50e9;

struct Timeline {
  std::map<int, double> streams;  // When each runs dry.
  double bus[2] = {};
};

Timeline& timeline() {
  static auto* const only = new Timeline;
  return *only;
}

double slowed(double seconds) {
  static const int64_t pace = setting("MOCK_PACE", 0);
  return seconds * pace;
}

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool has_passed(double time) {
  return std::isinf(time) ? state().link == Link::sound : time <= now();
}

void stall(cudaStream_t stream) { end_of(stream) = INFINITY; }

double& end_of(cudaStream_t stream) { return timeline().streams[id_of(stream)]; }

double end_of_all() {
  double end = 0;
  for (const auto& [id, time] : timeline().streams) end = std::max(end, time);
  return end;
}

void compute(cudaStream_t stream, double flops) {
  const double seconds = slowed(flops / kFlopsPerSecond);
  end_of(stream) = std::max(end_of(stream), now()) + seconds;
  state().counts["compute_us"] += seconds * 1e6;
}

void transfer(cudaStream_t stream, bool to_host, size_t bytes) {
  double& bus = timeline().bus[to_host];
  bus = std::max({bus, end_of(stream), now()}) + slowed(bytes / kBusBytesPerSecond);
  end_of(stream) = bus;
}

void sleep_until(double time) {
  while (!has_passed(time)) {
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(time - now(), 0.01)));
  }
}

}  // namespace mock
