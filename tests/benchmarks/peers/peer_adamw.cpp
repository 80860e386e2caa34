// The fused AdamW, or a bare loop that moves the same bytes, for the driver of the peers benchmark.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <new>
#include <optional>
#include <string_view>

#include "kernels/kernels.h"
#include "tests/benchmarks/peers/serve.h"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace tessera::peers {
namespace {

using Array = std::unique_ptr<float, decltype(&std::free)>;

/// Allocated as LibTorch allocates the arrays of the other contestants.
Array filled(int64_t numel, float value) {
  void* data = nullptr;
  if (posix_memalign(&data, 64, numel * sizeof(float)) != 0) throw std::bad_alloc();
  std::fill_n(static_cast<float*>(data), numel, value);
  return {static_cast<float*>(data), &std::free};
}

WIDEST_VECTORS void stream(const kernels::UpdateJob& job, int64_t begin, int64_t end) {
  const auto* gradient = static_cast<const float*>(job.gradient.data);
  float* master = job.master;
  auto* mean = static_cast<float*>(job.state[0]);
  auto* square = static_cast<float*>(job.state[1]);
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    const float value = gradient[i];
    master[i] += value;
    mean[i] += value;
    square[i] += value;
  }
}

/// Makes it the update of bf16 weights from bf16 gradients, with state of these bits.
void narrow(kernels::UpdateJob& job, kernels::StateFormat format, float* gradient, float* spare) {
  auto* weights = reinterpret_cast<uint16_t*>(spare);
  std::fill_n(weights, job.numel, 0x3ca4);
  std::fill_n(reinterpret_cast<uint16_t*>(gradient), job.numel, 0x3c24);
  job.gradient.dtype = kernels::Dtype::bf16;
  job.weights = {weights, kernels::Dtype::bf16};
  auto* bytes = reinterpret_cast<uint8_t*>(weights + job.numel);
  if (format.master_bits < 32) job.master = nullptr;
  if (format.master_bits == 24) job.corrections = reinterpret_cast<int8_t*>(bytes);
  job.moment_bits = format.moment_bits;
  job.exponents = {bytes + job.numel, bytes + job.numel + kernels::blocks_of(job.numel)};
}

/// The values and hyperparameters are those of rivals.py.
void run(bool fused, int64_t numel, std::optional<kernels::StateFormat> format) {
  const Array master = filled(numel, 0.02F);
  const Array gradient = filled(numel, 0.01F);
  const Array mean = filled(numel, 0);
  const Array square = filled(numel, 0);
  const Array spare = filled(format ? numel + 1 : 1, 0);
  kernels::UpdateJob job{.rule = kernels::Adam{.lr = 1e-4, .eps = 1e-6, .weight_decay = 0.01},
                         .numel = numel,
                         .gradient = {gradient.get()},
                         .master = master.get(),
                         .state = {mean.get(), square.get()},
                         .weights = {}};
  if (format) narrow(job, *format, gradient.get(), spare.get());
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  ++threads;
  const auto update = [&] {
    if (fused) return kernels::update({&job, 1}, threads);
#pragma omp parallel for num_threads(threads)
    for (int t = 0; t < threads; ++t) stream(job, numel * t / threads, numel * (t + 1) / threads);
  };
  const auto take_step = [&](int64_t /*micro_batch*/) {
    Step step = time_phases([] {}, [] {}, update);
    job.random = kernels::RandomBits::of(0, "", ++job.step);
    // A weight stands in for the loss, so that the driver compares the results.
    if (fused && !format) step.loss = job.master[numel - 1];
    return step;
  };
  serve([&] { return take_step; });
}

}  // namespace
}  // namespace tessera::peers

int main(int argc, char** argv) {
  const std::string_view kind = argc >= 3 ? argv[1] : "";
  const int64_t numel = argc >= 3 ? std::atoll(argv[2]) : 0;
  if ((kind != "fused" && kind != "stream") || numel < 1 || (argc != 3 && argc != 5)) {
    std::cerr << "Usage: peer_adamw fused|stream PARAMETERS [MASTER_BITS MOMENT_BITS]; `./dev "
                 "bench peers` runs it.\n";
    return 2;
  }
  std::optional<tessera::kernels::StateFormat> format;
  if (argc == 5) format = {std::atoi(argv[3]), std::atoi(argv[4])};
  tessera::peers::run(kind == "fused", numel, format);
}
