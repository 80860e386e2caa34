#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "kernels/kernels.h"

// The passes of kernels.h over the memory of the current CUDA device, with the same bits in every
// weight and state. Each call is one kernel launch, however long its table, and does not wait for
// it. A launch that fails is an Error. These exist only where TESSERA_CUDA is defined.
namespace tessera::kernels::cuda {

/// What a call borrows from its caller. The memory must be aligned for a double, and stay as it is
/// until the stream has run the launch.
struct Context {
  void* stream = nullptr;  ///< A cudaStream_t.
  std::function<void*(size_t bytes)> allocate;
  /// Copies to the device in the stream's order. The source is gone when the call returns.
  std::function<const void*(std::span<const std::byte>)> upload;
};

/// False without a GPU or a driver, and where either is too old for this build.
bool can_run();

void update(std::span<const UpdateJob> jobs, const Context& context);

/// `sums` is on the device. Their bits depend on the arrays' alignment, but not on timing.
void sum_squares(std::span<const NormJob> jobs, double* sums, const Context& context);

/// `sums` is on the device.
void checksum(std::span<const NormJob> jobs, uint32_t* sums, const Context& context);

void weighted_sum(std::span<const SumJob> jobs, const Context& context);

}  // namespace tessera::kernels::cuda
