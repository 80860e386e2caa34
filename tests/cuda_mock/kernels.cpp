// The CUDA runtime's kernels. Launches are checked and counted, and compute nothing.

#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "tests/cuda_mock/mock.h"

using namespace mock;

namespace {

thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pushed;

std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* const names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  const Call call;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.x > INT32_MAX || grid.y > 65535 ||
      grid.z > 65535 || threads == 0 || threads > 1024 || shared > 232448) {
    return refuse("cudaLaunchKernel", "bad grid or block", cudaErrorInvalidConfiguration);
  }
  if (physical_device(current_device) < 0) return last_error = cudaErrorNoDevice;
  if (device_of(stream) != current_device) {
    return refuse("cudaLaunchKernel", "another device's stream", cudaErrorInvalidResourceHandle);
  }
  const auto found = kernel_names().find(kernel);
  if (found == kernel_names().end()) return refuse("cudaLaunchKernel", "an unknown kernel");
  static const char* const mark = getenv("MOCK_MARK");
  if (mark != nullptr && strstr(found->second, mark) != nullptr) report("mark");
  count("kernel", stream, 0, found->second);
  return cudaSuccess;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 0; }
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  const Lock lock;
  kernel_names()[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* to) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  return answer(to, pushed.stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared,
                             cudaStream_t stream) {
  return launch(kernel, grid, block, shared, stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared,
                               cudaStream_t stream) {
  return launch(kernel, grid, block, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void**) {
  return launch(kernel, c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  if (physical_device(current_device) < 0) return last_error = cudaErrorNoDevice;
  if (setting("MOCK_FOREIGN", 0) != 0) return last_error = cudaErrorNoKernelImageForDevice;
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}

}  // extern "C"
