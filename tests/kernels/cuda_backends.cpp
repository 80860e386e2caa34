#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/passes.h"
#include "tests/kernels/backends.h"

namespace tessera::kernels {
namespace {

/// The Block of passes.h, with its threads run one after another.
struct SimulatedBlock {
  int64_t place;

  int64_t index() const { return place; }
  static void each(const auto& work) {
    for (int thread = 0; thread < cuda::kBlockThreads; ++thread) work(thread);
  }
  static double sum(const auto& work) {
    double total = 0;
    each([&](int thread) { total += work(thread); });
    return total;
  }
  static void by_quads(const auto& begin, const auto& end) {
    for (int first = 0; first < cuda::kBlockThreads; first += 4) {
      std::array<cuda::HeldMoments, 4> held;
      std::array<uint32_t, 2> largest{};
      for (int i = 0; i < 4; ++i) {
        held[i] = begin(first + i);
        for (const int slot : {0, 1})
          largest[slot] = std::max(largest[slot], held[i].largest[slot]);
      }
      for (int i = 0; i < 4; ++i) end(first + i, {held[i].rounded, largest});
    }
  }
  static void write(double* to, double value) { *to = value; }
  static void add(uint32_t* to, uint32_t value) { *to += value; }
  static unsigned arrive(unsigned* counter) { return ++*counter; }
};

/// Like a GPU, it runs the blocks in any order. The number of threads chooses which.
void run_grid(const cuda::Table& table, const auto& pass, int threads) {
  std::vector<int64_t> order(table.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(threads));
  const std::vector<std::byte> uploaded = table.bytes;
  for (const int64_t place : order) pass({uploaded.data(), table.jobs}, SimulatedBlock{place});
}

Backend simulated_grid() {
  return {.name = "SimulatedGrid",
          .update =
              [](auto jobs, int threads) {
                const cuda::Table table = cuda::tabulate(jobs);
                if (table.is_compact) return run_grid(table, cuda::CompactUpdatePass(), threads);
                run_grid(table, cuda::UpdatePass(), threads);
              },
          .sum_squares =
              [](auto jobs, std::span<double> sums, int threads) {
                const cuda::Table table = cuda::tabulate(jobs);
                std::vector<double> block_sums(table.blocks, std::nan(""));
                std::vector<unsigned> arrivals(table.jobs);
                run_grid(table,
                         cuda::SumSquaresPass{sums.data(), block_sums.data(), arrivals.data()},
                         threads);
              },
          .checksum =
              [](auto jobs, std::span<uint32_t> sums, int threads) {
                std::ranges::fill(sums, 0);
                run_grid(cuda::tabulate(jobs), cuda::ChecksumPass{sums.data()}, threads);
              },
          .weighted_sum =
              [](auto jobs, int threads) {
                run_grid(cuda::tabulate(jobs), cuda::WeightedSumPass(), threads);
              }};
}

void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// Pinned host memory, which kernels can reach.
std::shared_ptr<std::byte[]> mapped_memory(size_t bytes) {
  std::byte* memory = nullptr;
  require_success(cudaHostAlloc(&memory, std::max<size_t>(bytes, 1), cudaHostAllocMapped));
  std::fill_n(memory, bytes, std::byte{0xff});
  return {memory, cudaFreeHost};
}

/// Calls launch(context) with a new stream, and waits for that stream alone.
void run_on_gpu(const auto& launch) {
  cudaStream_t stream = nullptr;
  require_success(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  std::vector<std::shared_ptr<std::byte[]>> lent;
  const auto allocate = [&](size_t bytes) { return lent.emplace_back(mapped_memory(bytes)).get(); };
  launch(cuda::Context{stream, allocate, [&](std::span<const std::byte> bytes) {
                         std::byte* copy = allocate(bytes.size());
                         std::copy(bytes.begin(), bytes.end(), copy);
                         return copy;
                       }});
  require_success(cudaStreamSynchronize(stream));
  require_success(cudaStreamDestroy(stream));
}

template <class Sum>
auto summing_on_gpu(void (*pass)(std::span<const NormJob>, Sum*, const cuda::Context&)) {
  return [pass](std::span<const NormJob> jobs, std::span<Sum> sums, int /*threads*/) {
    const auto memory = mapped_memory(sums.size_bytes());
    auto* results = reinterpret_cast<Sum*>(memory.get());
    run_on_gpu([&](const auto& context) { pass(jobs, results, context); });
    std::copy_n(results, sums.size(), sums.begin());
  };
}

Backend gpu() {
  return {.name = "Gpu",
          .select = [] { return cuda::can_run() ? "" : "no GPU that can run these kernels"; },
          .allocate = mapped_memory,
          .update =
              [](auto jobs, int /*threads*/) {
                run_on_gpu([&](const auto& context) { cuda::update(jobs, context); });
              },
          .sum_squares = summing_on_gpu(&cuda::sum_squares),
          .checksum = summing_on_gpu(&cuda::checksum),
          .weighted_sum =
              [](auto jobs, int /*threads*/) {
                run_on_gpu([&](const auto& context) { cuda::weighted_sum(jobs, context); });
              }};
}

}  // namespace

std::vector<Backend> cuda_backends() { return {simulated_grid(), gpu()}; }

}  // namespace tessera::kernels
