// Times the kernels on 64M parameters, each in turn with a bare loop that moves the same bytes.
// `ratio` is the median over rounds of the kernel's speed as a share of that loop's. Exits with 1
// if a kernel misses its target.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <vector>

#include "kernels/kernels.h"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace tessera::kernels {
namespace {

constexpr int64_t kParameters = int64_t{64} << 20;
constexpr int kRounds = 15;
constexpr double kShareOfBareLoop = 0.8;

bool missed_target = false;

struct Buffers {
  std::vector<float> master = std::vector(kParameters, 0.5F);
  std::vector<float> mean = std::vector(kParameters, 0.01F);
  std::vector<float> square = std::vector(kParameters, 0.01F);
  std::vector<float> gradient = std::vector(kParameters, 0.01F);
  std::vector<uint16_t> gradient16 = std::vector<uint16_t>(kParameters, 0x3c23);
  std::vector<uint16_t> weights16 = std::vector<uint16_t>(kParameters, 0x3f00);

  Input gradient_in(Dtype dtype, int64_t at = 0) {
    return dtype == Dtype::fp32 ? Input{&gradient[at], dtype} : Input{&gradient16[at], dtype};
  }

  UpdateJob adamw(Dtype dtype, int64_t at, int64_t numel) {
    return {.rule = Adam{.weight_decay = 0.01},
            .step = 100,
            .numel = numel,
            .gradient = gradient_in(dtype, at),
            .gradient_scale = 0.5,
            .master = &master[at],
            .state = {&mean[at], &square[at]},
            .weights = dtype == Dtype::fp32 ? Output{} : Output{&weights16[at], dtype}};
  }
};

Buffers& buffers() {
  static Buffers shared;
  return shared;
}

WIDEST_VECTORS void stream_update(Buffers& b, Dtype dtype, int64_t begin, int64_t end) {
  float* master = b.master.data();
  float* mean = b.mean.data();
  float* square = b.square.data();
  const auto add = [&](int64_t i, float value) {
    master[i] += value;
    mean[i] += value;
    square[i] += value;
  };
  if (dtype == Dtype::fp32) {
    const float* gradient = b.gradient.data();
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) add(i, gradient[i]);
    return;
  }
  const uint16_t* gradient = b.gradient16.data();
  uint16_t* weights = b.weights16.data();
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    add(i, static_cast<float>(gradient[i]) * 1e-6F);
    weights[i] = gradient[i];
  }
}

WIDEST_VECTORS void stream_read(const void* data, int64_t begin, int64_t end) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  uint8_t seen = 0;
#pragma omp simd reduction(| : seen)
  for (int64_t i = begin; i < end; ++i) seen |= bytes[i];
  benchmark::DoNotOptimize(seen);
}

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Kernel, class Rival>
void race(benchmark::State& state, double target, const Kernel& kernel, const Rival& rival) {
  std::vector<double> ratios;
  while (state.KeepRunning()) {
    const double rival_seconds = seconds_for(rival);
    const double seconds = seconds_for(kernel);
    state.SetIterationTime(seconds);
    ratios.push_back(rival_seconds / seconds);
  }
  std::sort(ratios.begin(), ratios.end());
  const double ratio = ratios[ratios.size() / 2];
  state.SetItemsProcessed(state.iterations() * kParameters);
  state.counters["ratio"] = ratio;
  if (ratio < target) {
    state.SetLabel("BELOW TARGET");
    missed_target = true;
  }
}

/// `stream(begin, end)` is the bare loop over one thread's share of the parameters.
template <class Kernel, class Stream>
void compare(benchmark::State& state, int bytes_each, const Kernel& kernel, const Stream& stream) {
  const auto threads = static_cast<int>(state.range(0));
  const auto bare = [&] {
#pragma omp parallel for num_threads(threads)
    for (int t = 0; t < threads; ++t) {
      stream(kParameters * t / threads, kParameters * (t + 1) / threads);
    }
  };
  race(
      state, kShareOfBareLoop, [&] { kernel(threads); }, bare);
  state.SetBytesProcessed(state.iterations() * kParameters * bytes_each);
}

void adamw(benchmark::State& state, Dtype dtype) {
  Buffers& b = buffers();
  const UpdateJob job = b.adamw(dtype, 0, kParameters);
  compare(
      state, 28,
      [&](int threads) {
        update({&job, 1}, threads);
      },
      [&](int64_t begin, int64_t end) { stream_update(b, dtype, begin, end); });
}

/// `ratio` is its speed over that of the bf16 update with fp32 state.
void compact_adamw(benchmark::State& state, StateFormat format, double target) {
  Buffers& b = buffers();
  const UpdateJob full = b.adamw(Dtype::bf16, 0, kParameters);
  std::vector<uint16_t> weights = b.weights16;
  std::vector<int8_t> corrections(kParameters);
  // Zeros, which the first round makes ordinary numbers.
  std::vector<uint16_t> mean(kParameters), square(kParameters);
  std::vector<uint8_t> exponents(2 * blocks_of(kParameters));
  UpdateJob job = full;
  job.master = nullptr;
  job.weights.data = weights.data();
  job.corrections = format.master_bits == 24 ? corrections.data() : nullptr;
  job.state = {mean.data(), square.data()};
  job.moment_bits = format.moment_bits;
  job.exponents = {exponents.data(), &exponents[blocks_of(kParameters)]};
  const auto threads = static_cast<int>(state.range(0));
  race(
      state, target,
      [&] {
        update({&job, 1}, threads);
      },
      [&] {
        update({&full, 1}, threads);
      });
}

void norm(benchmark::State& state, Dtype dtype) {
  const NormJob job{buffers().gradient_in(dtype), kParameters};
  const int width = dtype == Dtype::fp32 ? 4 : 2;
  double sum = 0;
  compare(
      state, width,
      [&](int threads) {
        sum_squares({&job, 1}, {&sum, 1}, threads);
      },
      [&](int64_t begin, int64_t end) {
        stream_read(job.values.data, begin * width, end * width);
      });
}

/// What a table costs where memory does not hide it. The rate counts jobs.
void adamw_of_2000_tiny_jobs(benchmark::State& state) {
  std::vector<UpdateJob> jobs;
  jobs.reserve(2000);
  for (int64_t i = 0; i < 2000; ++i) jobs.push_back(buffers().adamw(Dtype::fp32, i * 64, i % 64));
  while (state.KeepRunning()) update(jobs, 1);
  state.SetItemsProcessed(state.iterations() * std::ssize(jobs));
}

void in_rounds(benchmark::internal::Benchmark* family) {
  family->ArgName("threads")->Arg(1)->Arg(benchmark::CPUInfo::Get().num_cpus);
  family->Iterations(kRounds)->UseManualTime();
  family->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(adamw, fp32, Dtype::fp32)->Apply(in_rounds);
BENCHMARK_CAPTURE(adamw, bf16, Dtype::bf16)->Apply(in_rounds);
BENCHMARK_CAPTURE(compact_adamw, bits_16_16, StateFormat{16, 16}, 1.5)->Apply(in_rounds);
BENCHMARK_CAPTURE(compact_adamw, bits_24_8, StateFormat{24, 8}, 1.0)->Apply(in_rounds);
BENCHMARK_CAPTURE(norm, fp32, Dtype::fp32)->Apply(in_rounds);
BENCHMARK_CAPTURE(norm, bf16, Dtype::bf16)->Apply(in_rounds);
BENCHMARK(adamw_of_2000_tiny_jobs)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tessera::kernels

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  if (!tessera::kernels::missed_target) return 0;
  std::cerr << "A kernel has missed its target.\n";
  return 1;
}
