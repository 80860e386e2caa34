#include <cuda_runtime.h>

#include <cstring>
#include <string>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/table.h"
#include "tessera/error.h"

namespace tessera::kernels::cuda {
namespace {

/// See passes.h. All threads of the block must make the same calls.
struct GpuBlock {
  TESSERA_DEVICE int64_t index() const { return blockIdx.x; }

  template <class Work>
  TESSERA_DEVICE void each(const Work& work) const {
    work(static_cast<int>(threadIdx.x));
  }

  template <class Work>
  TESSERA_DEVICE double sum(const Work& work) const {
    constexpr int kWarpThreads = 32;
    __shared__ double warp_sums[kBlockThreads / kWarpThreads];
    double value = work(static_cast<int>(threadIdx.x));
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
      value += __shfl_down_sync(0xffffffff, value, distance);
    }
    if (threadIdx.x % kWarpThreads == 0) warp_sums[threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    double total = 0;
    for (const double part : warp_sums) total += part;
    __syncthreads();
    return total;
  }

  template <class Begin, class End>
  TESSERA_DEVICE void by_quads(const Begin& begin, const End& end) const {
    HeldMoments held = begin(static_cast<int>(threadIdx.x));
    TESSERA_UNROLL
    for (uint32_t& largest : held.largest) {
      largest = larger(largest, __shfl_xor_sync(0xffffffff, largest, 1));
      largest = larger(largest, __shfl_xor_sync(0xffffffff, largest, 2));
    }
    end(static_cast<int>(threadIdx.x), held);
  }

  TESSERA_DEVICE void write(double* to, double value) const {
    if (threadIdx.x == 0) *to = value;
  }

  TESSERA_DEVICE void add(uint32_t* to, uint32_t value) const {
    if (threadIdx.x == 0) atomicAdd(to, value);
  }

  TESSERA_DEVICE unsigned arrive(unsigned* counter) const {
    __shared__ unsigned count;
    if (threadIdx.x == 0) {
      __threadfence();
      count = atomicAdd(counter, 1) + 1;
      __threadfence();
    }
    __syncthreads();
    return count;
  }
};

/// A short table travels with the launch, where no copy can queue behind offloaded weights.
struct TableArgument {
  const std::byte* uploaded;
  int64_t jobs;
  std::byte carried[4000];  // All arguments of a kernel must fit in 4 KiB.
};

template <class Pass>
__global__ void __launch_bounds__(kBlockThreads)
    run_pass(const __grid_constant__ TableArgument table, const Pass pass) {
  pass({table.uploaded != nullptr ? table.uploaded : table.carried, table.jobs}, GpuBlock());
}

/// The runtime is LibTorch's too, which would report a failure as that of its own next kernel.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

void check(cudaError_t status, const char* operation) {
  if (succeeded(status)) return;
  throw Error(std::string(operation) + ": CUDA could not start the kernel (" +
              cudaGetErrorString(status) +
              "). Earlier work may be the cause; CUDA_LAUNCH_BLOCKING=1 shows which.");
}

template <class Pass>
void launch(const char* operation, const Table& table, Pass pass, const Context& context) {
  if (table.jobs == 0) return;
  TableArgument argument{.jobs = table.jobs};
  if (table.bytes.size() <= sizeof(argument.carried)) {
    std::memcpy(argument.carried, table.bytes.data(), table.bytes.size());
  } else {
    argument.uploaded = static_cast<const std::byte*>(context.upload(table.bytes));
  }
  void* arguments[] = {&argument, &pass};
  check(cudaLaunchKernel(run_pass<Pass>, static_cast<unsigned>(table.blocks), kBlockThreads,
                         arguments, 0, static_cast<cudaStream_t>(context.stream)),
        operation);
}

}  // namespace

bool can_run() {
  cudaFuncAttributes attributes;
  return succeeded(cudaFuncGetAttributes(&attributes, run_pass<WeightedSumPass>));
}

void update(std::span<const UpdateJob> jobs, const Context& context) {
  const Table table = tabulate(jobs);
  if (table.is_compact) return launch("update", table, CompactUpdatePass(), context);
  launch("update", table, UpdatePass(), context);
}

void sum_squares(std::span<const NormJob> jobs, double* sums, const Context& context) {
  if (jobs.empty()) return;
  const Table table = tabulate(jobs);
  const size_t arrival_bytes = table.jobs * sizeof(unsigned);
  auto* block_sums =
      static_cast<double*>(context.allocate(table.blocks * sizeof(double) + arrival_bytes));
  auto* arrivals = reinterpret_cast<unsigned*>(block_sums + table.blocks);
  check(cudaMemsetAsync(arrivals, 0, arrival_bytes, static_cast<cudaStream_t>(context.stream)),
        "sum_squares");
  launch("sum_squares", table, SumSquaresPass{sums, block_sums, arrivals}, context);
}

void checksum(std::span<const NormJob> jobs, uint32_t* sums, const Context& context) {
  if (jobs.empty()) return;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check(cudaMemsetAsync(sums, 0, jobs.size() * sizeof(*sums), stream), "checksum");
  launch("checksum", tabulate(jobs), ChecksumPass{sums}, context);
}

void weighted_sum(std::span<const SumJob> jobs, const Context& context) {
  launch("weighted_sum", tabulate(jobs), WeightedSumPass(), context);
}

}  // namespace tessera::kernels::cuda
