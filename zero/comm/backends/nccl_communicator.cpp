#include "zero/comm/backends/nccl_communicator.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <vector>

#include "tessera/error.h"

namespace tessera::zero {
namespace {

// These types and values are the same in every NCCL 2. A result of 0 is success.
using NcclId = std::array<char, 128>;
constexpr int kNcclUint8 = 1;
constexpr int kNcclInt64 = 4;
constexpr int kNcclFloat32 = 7;
constexpr int kNcclFloat64 = 8;
/// 2.14, from which an abort may come at any time.
constexpr int kOldestNccl = 21400;

template <class Signature>
Signature* loaded(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

struct NcclCalls {
  using Transfer = int(void* data, size_t count, int type, int peer, void* handle, void* stream);
  using Move = int(const void* from, void* to, size_t count, int type, void* handle, void* stream);
  using Reduce = int(const void* from, void* to, size_t count, int type, int op, void* handle,
                     void* stream);
  using Broadcast = int(const void* from, void* to, size_t count, int type, int root, void* handle,
                        void* stream);

  int (*unique_id)(NcclId*) = loaded<int(NcclId*)>("ncclGetUniqueId");
  int (*init)(void**, int, NcclId, int) = loaded<int(void**, int, NcclId, int)>("ncclCommInitRank");
  int (*group_start)() = loaded<int()>("ncclGroupStart");
  int (*group_end)() = loaded<int()>("ncclGroupEnd");
  Move* all_gather = loaded<Move>("ncclAllGather");
  Move* all_to_all = loaded<Move>("ncclAlltoAll");  ///< Null before 2.28.
  Reduce* reduce_scatter = loaded<Reduce>("ncclReduceScatter");
  Reduce* all_reduce = loaded<Reduce>("ncclAllReduce");
  Broadcast* broadcast = loaded<Broadcast>("ncclBroadcast");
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

int nccl_type(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return kNcclFloat32;
  if (tensor.scalar_type() == at::kDouble) return kNcclFloat64;
  if (tensor.scalar_type() == at::kLong) return kNcclInt64;
  throw Error(c10::str("NCCL: a reduction of ", tensor.scalar_type(), " must be widened first"));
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
    : size_(size), device_(device) {
  const c10::DeviceGuard on_device(device_);
  NcclId bytes{};
  id.copy(bytes.data(), bytes.size());
  void* handle = nullptr;
  check_nccl(nccl().init(&handle, size, bytes, rank));
  handle_ = handle;
}

void NcclCommunicator::issue(const std::function<int(void* handle, void* stream)>& call) {
  const c10::DeviceGuard on_device(device_);
  void* stream = nullptr;
  if (nccl().current_stream(device_.index(), &stream) != 0) {
    throw Error(c10::str("NCCL: LibTorch has no stream on ", device_));
  }
  const std::lock_guard lock(issuing_);
  if (void* const handle = handle_) check_nccl(call(handle, stream));
  if (handle_ == nullptr) {
    throw Error("NCCL has been ended, since a rank is lost or this process is exiting");
  }
}

void NcclCommunicator::all_gather(const at::Tensor& input, const at::Tensor& output) {
  issue([&](void* handle, void* stream) {
    return nccl().all_gather(input.const_data_ptr(), output.data_ptr(), input.nbytes(), kNcclUint8,
                             handle, stream);
  });
}

void NcclCommunicator::reduce_scatter(const at::Tensor& input, const at::Tensor& output, Op op) {
  issue([&](void* handle, void* stream) {
    return nccl().reduce_scatter(input.const_data_ptr(), output.data_ptr(), output.numel(),
                                 nccl_type(output), static_cast<int>(op), handle, stream);
  });
}

void NcclCommunicator::all_reduce(const at::Tensor& tensor, Op op) {
  issue([&](void* handle, void* stream) {
    return nccl().all_reduce(tensor.const_data_ptr(), tensor.data_ptr(), tensor.numel(),
                             nccl_type(tensor), static_cast<int>(op), handle, stream);
  });
}

void NcclCommunicator::broadcast(const at::Tensor& tensor, int root) {
  issue([&](void* handle, void* stream) {
    return nccl().broadcast(tensor.const_data_ptr(), tensor.data_ptr(), tensor.nbytes(), kNcclUint8,
                            root, handle, stream);
  });
}

void NcclCommunicator::all_to_all(const at::Tensor& input, const at::Tensor& output) {
  const int64_t bytes = input.numel() / size_;
  if (nccl().all_to_all != nullptr) {
    return issue([&](void* handle, void* stream) {
      return nccl().all_to_all(input.const_data_ptr(), output.data_ptr(), bytes, kNcclUint8, handle,
                               stream);
    });
  }
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < size_; ++peer) {
    sends.push_back({peer, input.narrow(0, peer * bytes, bytes)});
    receives.push_back({peer, output.narrow(0, peer * bytes, bytes)});
  }
  send_receive(sends, receives);
}

void NcclCommunicator::send_receive(std::span<const Message> sends,
                                    std::span<const Message> receives) {
  issue([&](void* /*handle*/, void* stream) {
    int result = 0;
    const auto add = [&](NcclCalls::Transfer* transfer, const Message& message) {
      void* const handle = handle_;  // An abort does not wait long for a batch.
      if (result != 0 || handle == nullptr) return;
      result = transfer(message.bytes.data_ptr(), message.bytes.nbytes(), kNcclUint8, message.peer,
                        handle, stream);
    };
    check_nccl(nccl().group_start());
    for (const Message& message : receives) add(nccl().receive, message);
    for (const Message& message : sends) add(nccl().send, message);
    const int ended = nccl().group_end();
    return result != 0 ? result : ended;
  });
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
