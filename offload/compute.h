#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/kernels.h"

// The passes of kernels/kernels.h over tensors, wherever they are: SIMD kernels on `threads`
// threads for the CPU, CUDA kernels, or ATen operators for any other device. On an accelerator the
// work is put on the device's current stream, and the host does not wait for it.
//
// All tensors of one call are contiguous and on one device, and those of one job have the same
// number of elements, which may be zero. Masters and state are fp32, fp64 or as in compact.h, and
// the rest also bf16 or fp16. Anything else is an Error. A call with an fp64 tensor runs as ATen
// operators on every device, and its jobs that write fp64 compute in it. Autograd records nothing.
namespace tessera::offload {

/// The dtype of the sums, masters and state of weights that have this one.
constexpr at::ScalarType full_precision(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

/// The dtype of their state, where that has so many bits.
constexpr at::ScalarType state_dtype(at::ScalarType dtype, int bits) {
  return bits == 32 ? full_precision(dtype) : bits == 16 ? at::kBFloat16 : at::kByte;
}

/// See kernels::UpdateJob.
struct TensorUpdate {
  kernels::Rule rule{};
  int64_t step = 1;
  at::Tensor gradient{};
  double gradient_weight = 1;
  double gradient_scale = 1;
  at::Tensor master{};  ///< Undefined where the masters are compact.
  std::array<at::Tensor, kernels::kStateSlots> state{};  ///< Those that `rule` names are needed.
  at::Tensor weights{};  ///< Undefined where the masters are the weights.
  bool adopt_edits = false;
  at::Tensor corrections{};
  int moment_bits = 32;
  std::array<at::Tensor, 2> exponents{};
  kernels::RandomBits random{};
};

struct TensorTerm {
  at::Tensor values{};
  double factor = 1;
};

/// See kernels::SumJob.
struct TensorSum {
  at::Tensor out{};
  std::vector<TensorTerm> terms{};
};

void update(std::span<const TensorUpdate> jobs, int threads);

void weighted_sum(std::span<const TensorSum> jobs, int threads);

/// One fp64 sum per tensor, on their device (the CPU if there are none).
at::Tensor sum_squares(std::span<const at::Tensor> values, int threads);

/// One int32 per tensor, likewise. Equal bits give equal sums on every device.
at::Tensor checksum(std::span<const at::Tensor> values, int threads);

/// Why the passes run as ATen operators on this GPU, with the remedy.
std::optional<std::string> cuda_kernels_obstacle(at::Device gpu);

}  // namespace tessera::offload
