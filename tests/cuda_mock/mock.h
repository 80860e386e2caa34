#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>

struct CUstream_st {
  int device;
  int priority;
  int id;
};

// What the parts of the mock share. Hold a Lock while using any of it. Work is done, or passed
// over, at once; only waiting for it takes time.
namespace mock {

/// Between this rank and the others. See mock_cut_link.
enum class Link { sound, silent, failed };

struct State {
  std::mutex mutex;
  std::atomic<Link> link = Link::sound;
  std::set<int> contexts;  ///< By the device's index in this process.
  std::map<std::string, int64_t> counts;
};

State& state();

struct Lock : std::lock_guard<std::mutex> {
  Lock() : lock_guard(state().mutex) {}
};

template <class Value, class Given>
cudaError_t answer(Value* to, Given value) {
  if (to != nullptr) *to = value;
  return cudaSuccess;
}

// report.cpp

int64_t setting(const char* name, int64_t otherwise);
/// Counts one call and its bytes, and traces it.
void count(const std::string& name, cudaStream_t stream = nullptr, int64_t bytes = 0,
           const char* detail = "");
/// Changes a level such as the bytes allocated, and keeps its peak.
void change_level(const std::string& name, int64_t change);
/// Reports a call that the real library would refuse.
void complain(const char* function, const char* problem);
/// Appends all counts to the report as one line of JSON.
void report(const char* when);

// devices.cpp

extern thread_local int current_device;
extern thread_local cudaError_t last_error;

/// The Lock of a call that makes a context on the thread's device, as most do.
struct Call : Lock {
  Call() { state().contexts.insert(current_device); }
};

int physical_device_count();
/// The number in the machine of a device that this process sees under the index `device`.
int physical_device(int device);
size_t device_bytes();
/// Whether the process has begun to exit, under MOCK_UNLOAD.
bool unloaded();
/// Complains, and makes `error` the thread's last one.
cudaError_t refuse(const char* function, const char* problem,
                   cudaError_t error = cudaErrorInvalidValue);

// memory.cpp

enum class Kind { pageable, pinned, device };

struct Range {
  size_t bytes;
  Kind kind;
  int device;
};

/// The allocation or pinned range that holds all of these bytes, or else a pageable one.
Range range_of(const void* data, size_t bytes);

// streams.cpp

inline bool is_default(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}
inline int device_of(cudaStream_t stream) {
  return is_default(stream) ? current_device : stream->device;
}
inline int id_of(cudaStream_t stream) { return is_default(stream) ? 0 : stream->id; }
/// Counts a wait of the host under `name`, and sleeps until the stream is dry. It takes the Lock.
cudaError_t synchronize(const char* name, cudaStream_t stream);

// pace.cpp. Times are in seconds of the host's clock.

double now();
bool has_passed(double time);
/// Keeps the stream busy for as long as the link is cut.
void stall(cudaStream_t stream);
double& end_of(cudaStream_t stream);
double end_of_all();
void compute(cudaStream_t stream, double flops);
void transfer(cudaStream_t stream, bool to_host, size_t bytes);
/// Call it without the Lock.
void sleep_until(double time);

}  // namespace mock
