// What offload costs a GPU, on the mock at the pace that `./dev bench` sets. The host's update is
// real. Exits with 1 if it misses a target.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "offload/device_memory.h"
#include "tests/benchmarks/timed_gpt.h"

namespace tessera::bench {
namespace {

constexpr const char* kGpt = "gpt:layers=8,width=1024,heads=16,vocab=8192";
constexpr int64_t kSequence = 2048;
const std::string kStateOnHost = "zero_optimization.offload_optimizer.device=cpu";
const std::string kWeightsOnHost = "zero_optimization.offload_param.device=cpu";

TimedGpt gpt_at(int stage, std::vector<std::string> settings = {}) {
  settings.insert(settings.end(), {"bf16.enabled=true", "tessera.overlap_update=true",
                                   c10::str("zero_optimization.stage=", stage)});
  return {kGpt, kSequence, settings};
}

bool holds(const char* what, double figure, const char* relation, double limit) {
  return report(World::from_environment(), what, figure, relation, limit);
}

/// The bound has the forward and backward of a run without offload, so it excuses no transfer.
bool hides_the_update(int stage, const std::vector<std::string>& offload) {
  TimedGpt resident = gpt_at(stage);
  TimedGpt offloaded = gpt_at(stage, offload);
  bool met = true;
  for (const int64_t micro_batch : {4, 16, 32}) {
    const double ideal = resident.step_seconds(micro_batch, 3);
    PhaseSeconds phases = resident.phase_seconds(micro_batch, 3);
    // The host's speed drifts, so the step and the update are timed in turn.
    std::vector<std::pair<double, double>> rounds;
    for (int round = 0; round < (micro_batch == 4 ? 7 : 1); ++round) {
      const double seconds = offloaded.step_seconds(micro_batch, 5);
      rounds.emplace_back(seconds, offloaded.phase_seconds(micro_batch, 5).update);
    }
    std::ranges::sort(rounds, {}, [&](const auto& round) {
      phases.update = round.second;
      return round.first / phases.bound();
    });
    const double step = rounds[rounds.size() / 2].first;
    phases.update = rounds[rounds.size() / 2].second;
    std::printf(
        "stage %d%s, micro-batch %ld: forward %.0f ms, backward %.0f, update %.0f, step %.0f\n",
        stage, offload.size() > 1 ? " with the weights offloaded too" : "", micro_batch,
        1e3 * phases.forward, 1e3 * phases.backward, 1e3 * phases.update, 1e3 * step);
    met &= holds("step over bound", step / phases.bound(), "<=", 1.1);
    if (phases.update > phases.forward) {
      std::printf("  %-58s %8.3f\n", "tokens per second over those without offload", ideal / step);
    } else {
      met &= holds("tokens per second over those without offload", ideal / step, ">=", 0.9);
    }
  }
  return met;
}

/// As in a 7B model, every matrix is larger than a unit.
bool prefetches_large_tensors() {
  const auto seconds = [](std::vector<std::string> settings) {
    settings.insert(settings.end(), {kWeightsOnHost, kStateOnHost, "tessera.unit_size=5e5"});
    return gpt_at(3, settings).step_seconds(16, 5);
  };
  std::printf("stage 3 with matrices of 2 to 17 units, micro-batch 16\n");
  return holds("step with a prefetch of two units' size over the default",
               seconds({"zero_optimization.stage3_prefetch_bucket_size=1e6"}) / seconds({}),
               ">=", 1.1);
}

/// Where the update is longer than the forward pass. It also has to fetch the weights.
bool is_fast_with_compact_state(int master_bits, int moment_bits, double limit) {
  TimedGpt full = gpt_at(2, {kStateOnHost});
  TimedGpt compact = gpt_at(2, {kStateOnHost, c10::str("tessera.master_bits=", master_bits),
                                c10::str("tessera.moment_bits=", moment_bits)});
  std::array<double, 7> ratios{};
  for (double& ratio : ratios) ratio = compact.step_seconds(4, 5) / full.step_seconds(4, 5);
  std::ranges::sort(ratios);
  std::printf("stage 2 with %d/%d bits, micro-batch 4\n", master_bits, moment_bits);
  return holds("step over that with fp32 state", ratios[ratios.size() / 2], "<=", limit);
}

void limit_device_to(int64_t bytes) {
  offload::empty_cache(at::Device(at::kCUDA, 0));
  setenv("MOCK_MEMORY_MIB", std::to_string(bytes >> 20).c_str(), 1);
}

/// Nothing if it does not fit.
std::optional<double> seconds_under(const std::vector<std::string>& settings, int64_t micro_batch,
                                    MemoryReport* memory = nullptr) {
  offload::empty_cache(at::Device(at::kCUDA, 0));
  try {
    TimedGpt gpt = gpt_at(2, settings);
    const double seconds = gpt.step_seconds(micro_batch, 21);
    if (memory != nullptr) *memory = gpt.engine().memory();
    return seconds;
  } catch (const c10::OutOfMemoryError&) {
    return {};
  }
}

double offloaded_share(const MemoryReport& memory) {
  int64_t host = 0;
  int64_t all = 0;
  for (const MemoryKind kind :
       {MemoryKind::masters, MemoryKind::optimizer_state, MemoryKind::gradients}) {
    host += memory.of(kind, MemoryTier::host).bytes;
    all += memory.of(kind).bytes;
  }
  return static_cast<double>(host) / static_cast<double>(all);
}

bool places_well(int64_t micro_batch) {
  const std::string automatic = "tessera.placement=auto";
  limit_device_to(int64_t{80} << 30);
  int64_t needed = 0;
  {
    TimedGpt all_offloaded = gpt_at(2, {kStateOnHost});
    all_offloaded.step_seconds(micro_batch, 1);
    const auto memory = offload::DeviceMemory::of(all_offloaded.engine().device());
    needed = memory.total - memory.free;
  }
  const int64_t state = 16 * models::GptSpec::parse(kGpt, kSequence).parameter_count();
  limit_device_to(needed + state / 2);
  MemoryReport memory;
  const double chosen = seconds_under({automatic}, micro_batch, &memory).value_or(INFINITY);
  std::printf("room for half of the state, micro-batch %ld: auto offloads %.2f in %.0f ms",
              micro_batch, offloaded_share(memory), 1e3 * chosen);
  double best = INFINITY;
  // More than the least that fits is only slower.
  for (int twentieths = 6, fitting = 0; twentieths <= 20 && fitting < 2; ++twentieths) {
    const std::string ratio =
        c10::str("zero_optimization.offload_optimizer.ratio=", twentieths / 20.0);
    const std::optional<double> seconds = seconds_under({kStateOnHost, ratio}, micro_batch);
    if (!seconds) continue;
    std::printf("; ratio %.2f, %.0f ms", twentieths / 20.0, 1e3 * *seconds);
    best = std::min(best, *seconds);
    ++fitting;
  }
  std::printf("\n");
  const bool close = holds("automatic placement over the best ratio", chosen / best, "<=", 1.05);
  limit_device_to((needed + state) * 21 / 20);
  seconds_under({automatic}, micro_batch, &memory).value();
  return holds("share offloaded with 5% more room than all needs", offloaded_share(memory),
               "<=", 0) &&
         close;
}

}  // namespace
}  // namespace tessera::bench

int main(int argc, char** argv) try {
  using namespace tessera::bench;
  const std::string only = argc > 1 ? argv[1] : "";
  if (std::getenv("MOCK_PACE") == nullptr ||
      (!only.empty() && only != "overlap" && only != "prefetch" && only != "placement" &&
       only != "compact")) {
    std::fprintf(stderr,
                 "usage: ./dev bench mock_offload [overlap | prefetch | placement | compact]\n");
    return 2;
  }
  std::printf("On the mock, with no GPU\n");
  bool met = true;
  if (only.empty() || only == "overlap") {
    met &= hides_the_update(2, {kStateOnHost});
    met &= hides_the_update(3, {kStateOnHost});
    met &= hides_the_update(3, {kStateOnHost, kWeightsOnHost});
  }
  if (only.empty() || only == "prefetch") met &= prefetches_large_tensors();
  if (only.empty() || only == "placement") {
    for (const int64_t micro_batch : {4, 16}) met &= places_well(micro_batch);
  }
  if (only.empty() || only == "compact") {
    met &= is_fast_with_compact_state(16, 16, 1);
    met &= is_fast_with_compact_state(24, 8, 1.1);
  }
  return met ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_mock_offload: %s\n", error.what());
  return 1;
}
