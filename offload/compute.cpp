#include "offload/compute.h"

#include <ATen/ops/empty.h>
#include <c10/util/StringUtil.h>

#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "offload/aten_kernels.h"
#include "tessera/error.h"

#ifdef TESSERA_CUDA
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "kernels/cuda/cuda.h"
#endif

namespace tessera::offload {
namespace {

/// Checks the tensors of one call and turns them into the kernels' arguments.
class Operands {
 public:
  explicit Operands(const char* operation) : operation_(operation) {}

  /// That of the tensors seen so far.
  at::Device device() const { return device_.value_or(at::kCPU); }
  /// Whether none of them is fp64. Otherwise the arguments must not be used.
  bool suit_kernels() const { return !has_fp64_; }

  kernels::Input input(const char* role, const at::Tensor& tensor, int64_t numel) {
    const kernels::Dtype dtype = check(role, tensor, numel);
    return {tensor.const_data_ptr(), dtype};
  }

  kernels::Output output(const char* role, const at::Tensor& tensor, int64_t numel) {
    const kernels::Dtype dtype = check(role, tensor, numel);
    return {tensor.mutable_data_ptr(), dtype};
  }

  void* array_of(at::ScalarType dtype, const char* role, const at::Tensor& tensor, int64_t numel) {
    check_shape(role, tensor, numel);
    if (tensor.scalar_type() != dtype) {
      refuse(role, " is ", tensor.scalar_type(), "; it must be ", dtype);
    }
    has_fp64_ |= dtype == at::kDouble;
    return tensor.mutable_data_ptr();
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw Error(c10::str(operation_, ": ", parts..., "."));
  }

 private:
  void check_shape(const char* role, const at::Tensor& tensor, int64_t numel) {
    if (!tensor.defined()) refuse(role, " is undefined; it must be a tensor");
    if (tensor.layout() != at::kStrided || !tensor.is_contiguous()) {
      refuse(role, " must be dense and contiguous");
    }
    if (tensor.numel() != numel) {
      refuse(role, " has ", tensor.numel(), " elements; it must have ", numel);
    }
    if (!device_) device_ = tensor.device();
    if (tensor.device() != *device_) {
      refuse(role, " is on ", tensor.device(), "; it must be with the others on ", *device_);
    }
  }

  kernels::Dtype check(const char* role, const at::Tensor& tensor, int64_t numel) {
    check_shape(role, tensor, numel);
    switch (tensor.scalar_type()) {
      case at::kDouble:
        has_fp64_ = true;
        [[fallthrough]];
      case at::kFloat:
        return kernels::Dtype::fp32;
      case at::kBFloat16:
        return kernels::Dtype::bf16;
      case at::kHalf:
        return kernels::Dtype::fp16;
      default:
        refuse(role, " is ", tensor.scalar_type(), "; it must be Double, Float, BFloat16 or Half");
    }
  }

  const char* operation_;
  std::optional<at::Device> device_;
  bool has_fp64_ = false;
};

kernels::UpdateJob update_job(const TensorUpdate& job, Operands& operands) {
  const at::Tensor& main = job.master.defined() ? job.master : job.weights;
  const int64_t numel = main.numel();
  kernels::UpdateJob result{.rule = job.rule,
                            .step = job.step,
                            .numel = numel,
                            .gradient = operands.input("the gradient", job.gradient, numel),
                            .gradient_weight = static_cast<float>(job.gradient_weight),
                            .gradient_scale = static_cast<float>(job.gradient_scale),
                            .weights = job.weights.defined()
                                           ? operands.output("the weight", job.weights, numel)
                                           : kernels::Output{},
                            .adopt_edits = job.adopt_edits,
                            .moment_bits = job.moment_bits,
                            .random = job.random};
  if (job.master.defined() || result.weights.dtype == kernels::Dtype::fp32) {
    result.master = static_cast<float*>(
        operands.array_of(full_precision(main.scalar_type()), "the master", job.master, numel));
  } else if (job.corrections.defined()) {
    result.corrections = static_cast<int8_t*>(
        operands.array_of(at::kChar, "the correction", job.corrections, numel));
  }
  const kernels::StateSpec spec = kernels::state_spec(job.rule);
  if (job.moment_bits != 32 && !spec.are_moments) operands.refuse("this rule needs fp32 state");
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (!spec.uses(slot)) continue;
    result.state[slot] = operands.array_of(state_dtype(main.scalar_type(), job.moment_bits),
                                           spec.names.at(slot), job.state[slot], numel);
    if (job.moment_bits != 8) continue;
    result.exponents.at(slot) = static_cast<uint8_t*>(operands.array_of(
        at::kByte, "the exponent", job.exponents.at(slot), kernels::blocks_of(numel)));
  }
  return result;
}

/// Appends the job's terms to `terms`, which must have room: the result points into it.
kernels::SumJob sum_job(const TensorSum& job, Operands& operands,
                        std::vector<kernels::Term>& terms) {
  const int64_t numel = job.out.numel();
  const kernels::Output out = operands.output("the output", job.out, numel);
  for (const TensorTerm& term : job.terms) {
    terms.push_back(
        {operands.input("a term", term.values, numel), static_cast<float>(term.factor)});
  }
  return {out, std::span(terms).last(job.terms.size()), numel};
}

std::vector<kernels::NormJob> norm_jobs(std::span<const at::Tensor> values, Operands& operands) {
  std::vector<kernels::NormJob> table;
  table.reserve(values.size());
  for (const at::Tensor& tensor : values) {
    table.push_back({operands.input("a value", tensor, tensor.numel()), tensor.numel()});
  }
  return table;
}

/// An fp64 tensor as twice as many fp32 ones.
std::vector<at::Tensor> as_words(std::span<const at::Tensor> values) {
  std::vector<at::Tensor> words(values.begin(), values.end());
  for (at::Tensor& each : words) {
    if (each.scalar_type() != at::kDouble) continue;
    each = each.detach().as_strided({each.numel()}, {1}).view(at::kFloat);
  }
  return words;
}

#ifdef TESSERA_CUDA
/// Calls launch(context) for the current stream of `device`, if our CUDA kernels can run there.
template <class Launch>
bool launch_on_gpu(at::Device device, const Launch& launch) {
  if (!device.is_cuda()) return false;
  const c10::DeviceGuard on_device(device);
  if (!kernels::cuda::can_run()) return false;

  // Freeing these early is safe. LibTorch reuses device memory only later in the same stream, and
  // pinned memory only once its copy is over.
  std::vector<at::Tensor> lent;
  const auto allocate = [&](size_t bytes) {
    const auto options = at::dtype(at::kByte).device(device);
    return lent.emplace_back(at::empty({static_cast<int64_t>(bytes)}, options)).mutable_data_ptr();
  };
  const auto upload = [&](std::span<const std::byte> bytes) {
    const auto staged = at::empty({std::ssize(bytes)}, at::dtype(at::kByte).pinned_memory(true));
    std::memcpy(staged.mutable_data_ptr(), bytes.data(), bytes.size());
    return lent.emplace_back(staged.to(device, at::kByte, /*non_blocking=*/true)).const_data_ptr();
  };
  launch({c10::cuda::getCurrentCUDAStream(device.index()).stream(), allocate, upload});
  return true;
}
#endif

}  // namespace

void update(std::span<const TensorUpdate> jobs, int threads) {
  Operands operands("update");
  std::vector<kernels::UpdateJob> table;
  table.reserve(jobs.size());
  for (const TensorUpdate& job : jobs) table.push_back(update_job(job, operands));

  if (!operands.suit_kernels()) return aten::update(jobs);
  if (operands.device().is_cpu()) return kernels::update(table, threads);
#ifdef TESSERA_CUDA
  const auto launch = [&](const kernels::cuda::Context& on) { kernels::cuda::update(table, on); };
  if (launch_on_gpu(operands.device(), launch)) return;
#endif
  aten::update(jobs);
}

void weighted_sum(std::span<const TensorSum> jobs, int threads) {
  Operands operands("weighted_sum");
  size_t term_count = 0;
  for (const TensorSum& job : jobs) term_count += job.terms.size();
  std::vector<kernels::Term> terms;
  terms.reserve(term_count);
  std::vector<kernels::SumJob> table;
  table.reserve(jobs.size());
  for (const TensorSum& job : jobs) table.push_back(sum_job(job, operands, terms));

  if (!operands.suit_kernels()) return aten::weighted_sum(jobs);
  if (operands.device().is_cpu()) return kernels::weighted_sum(table, threads);
#ifdef TESSERA_CUDA
  const auto launch = [&](const kernels::cuda::Context& on) {
    kernels::cuda::weighted_sum(table, on);
  };
  if (launch_on_gpu(operands.device(), launch)) return;
#endif
  aten::weighted_sum(jobs);
}

at::Tensor sum_squares(std::span<const at::Tensor> values, int threads) {
  Operands operands("sum_squares");
  const std::vector<kernels::NormJob> table = norm_jobs(values, operands);
  if (!operands.suit_kernels()) return aten::sum_squares(values);
  const auto new_sums = [&] {
    return at::empty({std::ssize(values)}, at::dtype(at::kDouble).device(operands.device()));
  };
  at::Tensor sums;
  if (operands.device().is_cpu()) {
    sums = new_sums();
    kernels::sum_squares(table, {sums.mutable_data_ptr<double>(), values.size()}, threads);
  }
#ifdef TESSERA_CUDA
  launch_on_gpu(operands.device(), [&](const kernels::cuda::Context& on) {
    sums = new_sums();
    kernels::cuda::sum_squares(table, sums.mutable_data_ptr<double>(), on);
  });
#endif
  return sums.defined() ? sums : aten::sum_squares(values);
}

at::Tensor checksum(std::span<const at::Tensor> values, int threads) {
  Operands operands("checksum");
  const std::vector<kernels::NormJob> table = norm_jobs(values, operands);
  if (!operands.suit_kernels()) return checksum(as_words(values), threads);
  at::Tensor sums = at::empty({std::ssize(values)}, at::dtype(at::kInt).device(operands.device()));
  auto* words = static_cast<uint32_t*>(sums.mutable_data_ptr());
  if (operands.device().is_cpu()) {
    kernels::checksum(table, {words, values.size()}, threads);
    return sums;
  }
#ifdef TESSERA_CUDA
  const auto launch = [&](const kernels::cuda::Context& on) {
    kernels::cuda::checksum(table, words, on);
  };
  if (launch_on_gpu(operands.device(), launch)) return sums;
#endif
  return aten::checksum(values);
}

std::optional<std::string> cuda_kernels_obstacle([[maybe_unused]] at::Device gpu) {
#ifdef TESSERA_CUDA
  const c10::DeviceGuard on_device(gpu);
  if (kernels::cuda::can_run()) return {};
  return "tessera's kernels were not compiled for this GPU or its driver; name the GPU in "
         "CMAKE_CUDA_ARCHITECTURES, and use the nvcc of LibTorch's CUDA version";
#else
  return "tessera was built without its CUDA kernels; build it with nvcc 12 or later";
#endif
}

}  // namespace tessera::offload
