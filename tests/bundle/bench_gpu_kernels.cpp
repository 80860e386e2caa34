// Times the CUDA kernels beside LibTorch's fused operators and a copy within the GPU, and compares
// their results. Exits with 1 if a figure misses its limit.

#include <ATen/DeviceAccelerator.h>
#include <torch/torch.h>

#include <iostream>

#include "integrations/command/bench/probes.h"
#include "offload/compute.h"
#include "tests/bundle/protocol.h"

namespace tessera::bundle {
namespace {

constexpr int kLaunches = 10;
constexpr const char* kRate = "GB/s";
constexpr kernels::Adam kAdamW{.weight_decay = 0.01};

using Tensors = std::vector<at::Tensor>;
using Work = std::function<void()>;

/// A model's worth of tensors, many times the size of a GPU's cache.
struct Shape {
  int64_t numel() const { return count * each; }

  int64_t count = 0;
  int64_t each = 0;
};

double relative_gap(const at::Tensor& actual, const at::Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

class KernelBench {
 public:
  explicit KernelBench(at::Device device) : device_(device) {}

  bool holds() const { return holds_; }

  void time_copies() {
    const at::Tensor from = at::randn({sized(1 << 28, 1 << 12)}, device_);
    const at::Tensor to = at::empty_like(from);
    bandwidth_ = 2 * from.nbytes() / seconds([&] { to.copy_(from); });
    report({"a copy within the GPU", kRate, bandwidth_ / 1e9});
    if (!device_.is_cuda()) return;
    const bench::Json bus = bench::probe_bus(world_, device_, sized(1 << 28, 1 << 12));
    const std::string kind = bus["pinned"].is_null() ? "pageable" : "pinned";
    const auto rate = [&](const char* key) { return bus[kind][key].get<double>() / 1e9; };
    report({"a copy from " + kind + " memory", kRate, rate("to_device_bytes_per_second")});
    report({"a copy to " + kind + " memory", kRate, rate("to_host_bytes_per_second")});
  }

  /// LibTorch's has no masters, so it always updates fp32 weights. That moves as many bytes.
  void time_adamw(const std::string& row, Shape shape, at::ScalarType dtype) {
    const at::Tensor start = 0.02 * at::randn({shape.numel()}, device_);
    const at::Tensor gradient = at::randn_like(start).to(dtype);
    const auto cut = [&](const at::Tensor& whole) { return whole.split(shape.each); };
    const auto zeros = [&] { return cut(at::zeros_like(start)); };

    const at::Tensor ours = start.clone();
    const Tensors masters = cut(ours), gradients = cut(gradient), means = zeros(),
                  squares = zeros();
    const Tensors rounded = dtype == at::kFloat ? Tensors(shape.count) : cut(start.to(dtype));
    std::vector<offload::TensorUpdate> jobs;
    jobs.reserve(shape.count);
    for (int64_t i = 0; i < shape.count; ++i) {
      jobs.push_back({.rule = kAdamW,
                      .gradient = gradients[i],
                      .master = masters[i],
                      .state = {means[i], squares[i]},
                      .weights = rounded[i]});
    }
    const double own_seconds = seconds([&] { offload::update(jobs, 1); });

    const at::Tensor theirs = start.clone();
    const Tensors weights = cut(theirs), wide = cut(gradient.to(at::kFloat));
    const Tensors their_means = zeros(), their_squares = zeros();
    const Tensors steps(shape.count, at::ones({}, device_));
    const double their_seconds = seconds([&] {
      at::_fused_adamw_(weights, wide, their_means, their_squares, {}, steps, kAdamW.lr,
                        kAdamW.beta1, kAdamW.beta2, kAdamW.weight_decay, kAdamW.eps,
                        /*amsgrad=*/false, /*maximize=*/false);
    });
    compare(row, 28 * shape.numel(), own_seconds, their_seconds,
            relative_gap(ours - start, theirs - start));
  }

  /// Beside the bf16 update with fp32 state, which it must not be slower than.
  void time_compact_adamw(const std::string& row, Shape shape, kernels::StateFormat format) {
    const auto seconds_with = [&](kernels::StateFormat bits) {
      const auto make = [&](int64_t numel, at::ScalarType dtype) {
        return at::zeros({numel}, at::dtype(dtype).device(device_));
      };
      std::vector<offload::TensorUpdate> jobs(shape.count,
                                              {.rule = kAdamW,
                                               .moment_bits = bits.moment_bits,
                                               .random = kernels::RandomBits::of(0, row, 1)});
      for (offload::TensorUpdate& job : jobs) {
        job.gradient = make(shape.each, at::kBFloat16).normal_();
        job.weights = make(shape.each, at::kBFloat16).normal_(0, 0.02);
        if (bits.master_bits == 32) job.master = job.weights.to(at::kFloat);
        if (bits.master_bits == 24) job.corrections = make(shape.each, at::kChar);
        for (const int slot : {0, 1}) {
          job.state.at(slot) =
              make(shape.each, offload::state_dtype(at::kBFloat16, bits.moment_bits));
          job.exponents.at(slot) = make(kernels::blocks_of(shape.each), at::kByte);
        }
      }
      return seconds([&] { offload::update(jobs, 1); });
    };
    const double own = seconds_with(format);
    const double bytes = 2 + 2 * (2 + format.master_bytes() + 2 * format.moment_bytes());
    report({row, kRate, bytes * static_cast<double>(shape.numel()) / own / 1e9});
    report({row,
            "Speed over fp32 state's",
            seconds_with({}) / own,
            {},
            sized<std::optional<double>>(1, {})});
  }

  void time_norm(const std::string& row, Shape shape, at::ScalarType dtype) {
    const at::Tensor whole = at::randn({shape.numel()}, device_).to(dtype);
    const Tensors values = whole.split(shape.each);
    at::Tensor ours;
    Tensors theirs;
    const double own_seconds = seconds([&] { ours = offload::sum_squares(values, 1); });
    const double their_seconds =
        seconds([&] { theirs = at::_foreach_norm(values, 2, at::kFloat); });
    compare(row, whole.nbytes(), own_seconds, their_seconds,
            relative_gap(ours.sqrt(), at::stack(theirs).to(at::kDouble)));
  }

 private:
  double seconds(const Work& launch) const {
    const auto launch_and_wait = [&] {
      for (int i = 0; i < kLaunches; ++i) launch();
      if (device_.is_cuda()) at::accelerator::synchronizeDevice(device_.index());
    };
    return bench::median_seconds(world_, launch_and_wait) / kLaunches;
  }

  void compare(const std::string& row, double bytes, double ours, double theirs, double gap) {
    const auto target = [](double least) { return sized<std::optional<double>>(least, {}); };
    report({row, kRate, bytes / ours / 1e9});
    report({row, "Speed over the copy's", bytes / ours / bandwidth_, {}, target(0.8)});
    report({row, "Speed over LibTorch's", theirs / ours, {}, target(0.95)});
    report({row, "Gap to LibTorch's result", gap, 1e-4});
  }

  void report(const Figure& figure) {
    figure.print();
    holds_ &= figure.holds();
  }

  World world_ = World::single_process();
  at::Device device_;
  double bandwidth_ = 0;  ///< Bytes read and written in a second.
  bool holds_ = true;
};

bool run() {
  const bool on_cpu = rehearsal() == Rehearsal::simulated;
  if (!on_cpu && !torch::cuda::is_available()) {
    std::cout << "bench_gpu_kernels: there is no GPU to measure\n";
    return true;
  }
  KernelBench timer(on_cpu ? at::Device(at::kCPU) : at::Device(at::kCUDA, 0));
  const Shape large = sized<Shape>({64, 1 << 23}, {4, 1 << 10});
  const Shape small = sized<Shape>({2048, 1 << 18}, {64, 1 << 6});
  timer.time_copies();
  timer.time_adamw("AdamW, fp32", large, at::kFloat);
  timer.time_adamw("AdamW, bf16", large, at::kBFloat16);
  timer.time_adamw("AdamW, bf16, many tensors", small, at::kBFloat16);
  timer.time_compact_adamw("AdamW, 16/16", large, {16, 16});
  timer.time_compact_adamw("AdamW, 24/8", large, {24, 8});
  timer.time_norm("norm, fp32", large, at::kFloat);
  timer.time_norm("norm, bf16", large, at::kBFloat16);
  return timer.holds();
}

}  // namespace
}  // namespace tessera::bundle

int main() {
  try {
    return tessera::bundle::run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "bench_gpu_kernels: " << error.what() << '\n';
    return 3;
  }
}
