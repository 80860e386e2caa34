// The driver and NVML, as far as LibTorch calls them.

#include <dlfcn.h>

#include <cstdio>

#include "tests/cuda_mock/stubs.h"

using namespace mock;

namespace {

int unsupported() {
  fputs("mock: a driver function that is not mocked was called\n", stderr);
  return cudaErrorNotSupported;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(unsupported);
  return answer(result, cudaDriverEntryPointSuccess);
}

ANSWERS(cuCtxGetCurrent, &handle)
ANSWERS(cuModuleLoadData, &handle)
ANSWERS(cuModuleGetFunction, &handle)
IGNORES(cuCtxSetCurrent)
int cuGetErrorString(int, const char** text) { return *text = "not mocked", 0; }
int cuLaunchKernel(void*, int, int, int, int, int, int, int, cudaStream_t stream) {
  return launched("kernel", stream, __func__);
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  const Lock lock;
  return *flags = 0, *active = state().contexts.contains(device), 0;
}

IGNORES(nvmlInit)
IGNORES(nvmlInit_v2)
IGNORES(nvmlDeviceGetNvLinkRemoteDeviceType)
IGNORES(nvmlDeviceGetNvLinkRemotePciInfo_v2)
IGNORES(nvmlDeviceGetHandleByPciBusId_v2)
ANSWERS(nvmlDeviceGetCount_v2, physical_device_count())
ANSWERS(nvmlSystemGetCudaDriverVersion_v2, CUDART_VERSION)
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* processes) { return *processes = 0; }

}  // extern "C"
