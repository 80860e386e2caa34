#include "zero/comm/nccl_communicator.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <exception>

#include "tessera/error.h"

namespace tessera::zero {
namespace {

// These types and values are the same in every NCCL 2. A result of 0 is success.
using NcclId = std::array<char, 128>;
constexpr int kNcclUint8 = 1;
/// 2.14, from which an abort may come at any time.
constexpr int kOldestNccl = 21400;

template <class Signature>
Signature* loaded(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

struct NcclCalls {
  using Transfer = int(void* data, size_t count, int type, int peer, void* handle, void* stream);

  int (*unique_id)(NcclId*) = loaded<int(NcclId*)>("ncclGetUniqueId");
  int (*init)(void**, int, NcclId, int) = loaded<int(void**, int, NcclId, int)>("ncclCommInitRank");
  int (*group_start)() = loaded<int()>("ncclGroupStart");
  int (*group_end)() = loaded<int()>("ncclGroupEnd");
  Transfer* send = loaded<Transfer>("ncclSend");
  Transfer* receive = loaded<Transfer>("ncclRecv");
  int (*async_error)(void*, int*) = loaded<int(void*, int*)>("ncclCommGetAsyncError");
  int (*abort)(void*) = loaded<int(void*)>("ncclCommAbort");
  const char* (*error_string)(int) = loaded<const char*(int)>("ncclGetErrorString");
  const char* (*last_error)(void*) = loaded<const char*(void*)>("ncclGetLastError");
  /// Of LibTorch's stable C interface.
  int32_t (*current_stream)(int32_t, void**) =
      loaded<int32_t(int32_t, void**)>("aoti_torch_get_current_cuda_stream");
};

const NcclCalls& nccl() {
  static const NcclCalls calls;
  return calls;
}

std::string describe_nccl(int result) {
  const std::string detail = nccl().last_error(nullptr);
  return nccl().error_string(result) + (detail.empty() ? "" : ": " + detail);
}

void check_nccl(int result) {
  if (result != 0) throw Error("NCCL: " + describe_nccl(result));
}

std::optional<std::string> find_nccl() {
  if (!TESSERA_NCCL) return "tessera was built with TESSERA_NCCL off";
  // A LibTorch that was built from source may keep its copy to itself.
  dlopen("libnccl.so.2", RTLD_NOW | RTLD_GLOBAL);
  const auto get_version = loaded<int(int*)>("ncclGetVersion");
  if (get_version == nullptr) return "there is no libnccl.so.2; install NCCL";
  if (int version = 0; get_version(&version) == 0 && version >= kOldestNccl) return {};
  return "NCCL is older than 2.14; install a later one";
}

}  // namespace

const std::optional<std::string>& NcclCommunicator::obstacle() {
  static const std::optional<std::string> found = find_nccl();
  return found;
}

std::string NcclCommunicator::new_id() {
  NcclId id{};
  check_nccl(nccl().unique_id(&id));
  return {id.begin(), id.end()};
}

NcclCommunicator::NcclCommunicator(const std::string& id, int rank, int size, c10::Device device)
    : device_(device) {
  const c10::DeviceGuard on_device(device_);
  NcclId bytes{};
  id.copy(bytes.data(), bytes.size());
  void* handle = nullptr;
  check_nccl(nccl().init(&handle, size, bytes, rank));
  handle_ = handle;
}

void NcclCommunicator::exchange(std::span<const Message> sends, std::span<const Message> receives) {
  const c10::DeviceGuard on_device(device_);
  void* stream = nullptr;
  if (nccl().current_stream(device_.index(), &stream) != 0) {
    throw Error(c10::str("NCCL: LibTorch has no stream on ", device_));
  }
  const std::lock_guard lock(issuing_);
  int result = 0;
  const auto add = [&](NcclCalls::Transfer* transfer, const Message& message) {
    void* const handle = handle_;
    if (result != 0 || handle == nullptr) return;
    result = transfer(message.data, message.bytes, kNcclUint8, message.peer, handle, stream);
  };
  check_nccl(nccl().group_start());
  for (const Message& message : receives) add(nccl().receive, message);
  for (const Message& message : sends) add(nccl().send, message);
  const int ended = nccl().group_end();
  check_nccl(result != 0 ? result : ended);
  if (handle_ == nullptr) {
    throw Error("NCCL has been ended, since a rank is lost or this process is exiting");
  }
}

std::optional<std::string> NcclCommunicator::failure() {
  const std::lock_guard lock(ending_);
  if (handle_ == nullptr) return {};
  int state = 0;
  check_nccl(nccl().async_error(handle_, &state));
  if (state == 0) return {};
  return describe_nccl(state);
}

void NcclCommunicator::abort() noexcept {
  const std::lock_guard lock(ending_);
  if (handle_ == nullptr) return;
  // A batch that takes this long to issue is itself waiting for a lost rank.
  const std::unique_lock between_batches(issuing_, std::chrono::seconds(1));
  void* const handle = handle_.exchange(nullptr);
  try {
    const c10::DeviceGuard on_device(device_);  // See Note [The device of a thread].
    nccl().abort(handle);
  } catch (const std::exception&) {
    // The device has failed, and runs nothing more.
  }
}

}  // namespace tessera::zero
