// bench_overlap [FOLDER]: trains a GPT on the CPU with its optimizer state in swap files in FOLDER,
// by default the current one, with the update overlapped and without. Exits with 1 unless the
// overlap is faster.

#include <algorithm>
#include <filesystem>

#include "tests/benchmarks/timed_gpt.h"

namespace tessera::bench {
namespace {

constexpr int kRounds = 9;

/// With one sequence, the forward takes about as long as the update.
bool overlap_pays(int stage, const std::string& folder) {
  const auto gpt = [&](bool overlap) {
    return TimedGpt("gpt:layers=8,width=512,heads=8,vocab=8192", 256,
                    {c10::str("zero_optimization.stage=", stage),
                     "zero_optimization.offload_optimizer.device=nvme",
                     "zero_optimization.offload_optimizer.nvme_path=" + folder,
                     c10::str("tessera.overlap_update=", overlap ? "true" : "false")});
  };
  TimedGpt plain = gpt(false);
  TimedGpt overlapped = gpt(true);
  std::vector<double> ratios;
  for (int round = 0; round < kRounds; ++round) {
    const double without = plain.step_seconds(1, 3);
    const double with = overlapped.step_seconds(1, 3);
    overlapped.engine().wait_for_update();
    std::printf("stage %d: %.0f ms without overlap, %.0f ms with it\n", stage, 1e3 * without,
                1e3 * with);
    ratios.push_back(without / with);
  }
  std::ranges::sort(ratios);
  return report(plain.engine().world(), "median of tokens per second, with over without",
                ratios[kRounds / 2], ">=", 1.03);
}

}  // namespace
}  // namespace tessera::bench

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && !std::filesystem::is_directory(argv[1]))) {
    std::fprintf(stderr, "usage: %s [FOLDER], which exists and has 1 GB free\n", argv[0]);
    return 2;
  }
  bool met = true;
  for (const int stage : {2, 3})
    met &= tessera::bench::overlap_pays(stage, argc == 2 ? argv[1] : ".");
  return met ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_overlap: %s\n", error.what());
  return 1;
}
