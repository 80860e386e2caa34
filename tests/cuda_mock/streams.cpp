// The CUDA runtime's streams and events, and the host's waits for them.

#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda_mock/mock.h"

using namespace mock;

struct CUevent_st {
  int device;
  double time = 0;
};

namespace {

/// Counts a wait of the host, and sleeps until the time that `end` gives under the lock.
template <class End>
cudaError_t wait(const char* name, cudaStream_t stream, End end) {
  double time = 0;
  {
    const Lock lock;
    count(name, stream);
    time = end();
  }
  sleep_until(time);
  return cudaSuccess;
}

cudaError_t ready(double time) { return has_passed(time) ? cudaSuccess : cudaErrorNotReady; }

void delay_if_updating() {
  static const int64_t milliseconds = setting("MOCK_UPDATE_DELAY_MS", 0);
  char name[16] = {};
  if (milliseconds == 0 || pthread_getname_np(pthread_self(), name, sizeof(name)) != 0) return;
  if (strcmp(name, "tessera-update") == 0) sleep_until(now() + milliseconds / 1e3);
}

}  // namespace

cudaError_t mock::synchronize(const char* name, cudaStream_t stream) {
  return wait(name, stream, [&] { return end_of(stream); });
}

extern "C" {

cudaError_t cudaDeviceSynchronize() { return wait("sync.device", nullptr, end_of_all); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  const Call call;
  static int made = 0;
  return answer(stream, new CUstream_st{current_device, priority, ++made});
}

cudaError_t cudaStreamCreate(cudaStream_t* to) { return cudaStreamCreateWithPriority(to, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return synchronize("sync.stream", stream);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock;
  return ready(end_of(stream));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return answer(priority, is_default(stream) ? 0 : stream->priority);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Call call;
  count("event.wait", stream);
  end_of(stream) = std::max(end_of(stream), event->time);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  const Call call;
  return answer(event, new CUevent_st{current_device});
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  delay_if_updating();
  const Call call;
  if (event->device != device_of(stream)) {
    return refuse(__func__, "another device's event", cudaErrorInvalidResourceHandle);
  }
  count("event.record", stream);
  event->time = end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock;
  return unloaded() ? cudaErrorCudartUnloading : ready(event->time);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return answer(ms, 1.0F); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait("sync.event", nullptr, [&] { return event->time; });
}

}  // extern "C"
