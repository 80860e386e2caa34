#include "zero/comm/nccl.h"

#ifdef USE_C10D_NCCL

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <vector>

#include "tessera/error.h"

namespace tessera::zero {
namespace {

// The size of ProcessGroupNCCL's options depends on the version of nccl.h.
void require_libtorchs_nccl_header() {
  const uint64_t version = torch::cuda::nccl::version();
  const uint64_t major = version >> 32;
  const uint64_t minor = version >> 16 & 0xffff;
  if (major == NCCL_MAJOR && minor == NCCL_MINOR) return;
  throw Error(c10::str("tessera was built with NCCL ", NCCL_MAJOR, ".", NCCL_MINOR,
                       " and LibTorch with ", major, ".", minor,
                       "; configure with -DLibTorch_NCCL_INCLUDE_DIR=<the folder with LibTorch's "
                       "version of nccl.h>, or with -DTESSERA_NCCL=OFF"));
}

/// A byte for each rank, and room for one from each.
Exchange greetings(int size, at::Device device) {
  const at::TensorOptions bytes = at::dtype(at::kByte).device(device);
  return {std::vector(size, at::zeros({1}, bytes)), at::empty({size, 1}, bytes).unbind()};
}

class NcclGroup {
 public:
  /// Involves no other rank.
  NcclGroup(Mesh& mesh, at::Device device, int tag) : mesh_(mesh), device_(device) {
    const c10::DeviceGuard on_device(device);
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = mesh.timeout();
    options->group_name = c10::str("tessera_nccl_", tag);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(options->group_name, mesh.store());
    // A failed group leaves this key outside all prefixes, and a group that finds it ends its
    // process eight minutes later. See Note [The roll call] for stores that outlive their ranks.
    store->getUnderlyingNonPrefixStore()->deleteKey(c10d::kStoreDumpKey);
    group_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, mesh.rank(), mesh.size(), options);
    group_->setBoundDeviceId(device);
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  // An orderly end delivers what is still on its way, but may wait for the other ranks.
  ~NcclGroup() {
    if (state_ == State::open)
      end(std::uncaught_exceptions() == 0 ? &Group::shutdown : &Group::abort);
    if (state_ == State::broken) group_.release();  // Its destructor would try again.
  }

  /// Collective. Otherwise the first batch would do this, and wait for ranks that are not in it.
  void connect() {
    const c10::DeviceGuard on_device(device_);
    group_->eagerConnectSingleDevice(device_);
  }

  /// NCCL's kernels would wait for a lost rank for ever, and with them whoever waits for the
  /// device.
  void abort() {
    // A batch that takes this long to issue is itself waiting for those kernels.
    const std::unique_lock between_batches(issuing_, std::chrono::seconds(1));
    end(&Group::abort);
  }

  // One batch, so that the order of sends and receives cannot deadlock. c10d runs it on a stream of
  // its own, after what the current stream has been given.
  void exchange(PerRank sends, PerRank receives) {
    const c10::DeviceGuard on_device(device_);
    std::vector<Message> outgoing = messages(sends);
    std::vector<Message> incoming = messages(receives);
    if (outgoing.empty() && incoming.empty()) return;
    const std::lock_guard lock(issuing_);
    mesh_.require_connection();
    group_->setTimeout(mesh_.timeout());
    group_->startCoalescing();
    for (Message& message : incoming) group_->recv(message.bytes, message.peer, /*tag=*/0);
    for (Message& message : outgoing) group_->send(message.bytes, message.peer, /*tag=*/0);
    // Given no time-out, it is the current stream that waits and not the host.
    if (const auto work = group_->endCoalescing()) work->wait();
  }

 private:
  using Group = c10d::Backend;
  enum class State { open, ended, broken };

  struct Message {
    int peer;
    std::vector<at::Tensor> bytes;
  };

  void end(void (Group::*how)()) noexcept {
    try {
      ((*group_).*how)();
      state_ = State::ended;
    } catch (const std::exception&) {
      state_ = State::broken;  // The device has failed, or has gone at exit.
    }
  }

  // As bytes, since NCCL lacks some dtypes. All is checked here, while no batch is open.
  std::vector<Message> messages(PerRank tensors) const {
    std::vector<Message> result;
    for (int peer = 0; peer < group_->getSize(); ++peer) {
      const at::Tensor& tensor = tensors[peer];
      if (peer == group_->getRank() || !tensor.defined() || tensor.numel() == 0) continue;
      if (tensor.device() != device_ || !tensor.is_contiguous()) {
        throw Error(c10::str("exchange: the tensor for rank ", peer, ", which is on ",
                             tensor.device(), ", must be contiguous and on ", device_));
      }
      result.push_back({peer, {tensor.as_strided({tensor.numel()}, {1}).view(at::kByte)}});
    }
    return result;
  }

  Mesh& mesh_;
  at::Device device_;
  c10::intrusive_ptr<Group> group_;
  std::timed_mutex issuing_;
  State state_ = State::open;
};

std::shared_ptr<NcclGroup> start_nccl(Mesh& mesh, at::Device device, int tag) {
  require_libtorchs_nccl_header();
  const Exchange over_nccl = greetings(mesh.size(), device);
  auto group = std::make_shared<NcclGroup>(mesh, over_nccl.sends[0].device(), tag);
  // NCCL connects without a time-out, so first see that every rank has come and can use its GPU.
  const Exchange over_mesh = greetings(mesh.size(), at::kCPU);
  mesh.exchange(tag, over_mesh.sends, over_mesh.receives);
  group->connect();
  // It links two ranks, and takes the memory for that, when they first exchange.
  group->exchange(over_nccl.sends, over_nccl.receives);
  return group;
}

}  // namespace

Transport nccl_transport(Mesh& mesh, at::Device device, int tag) {
  const auto give_up = [&](const char* cause) {
    const std::string reason = c10::str(
        "rank ", mesh.rank(), " could not start NCCL on ", device,
        "; each rank needs a GPU of its own, and NCCL_DEBUG=INFO shows more (", cause, ")");
    mesh.sever(reason);
    return PeerError(reason);
  };
  std::shared_ptr<NcclGroup> group;
  try {
    group = start_nccl(mesh, device, tag);
  } catch (const Error& error) {
    mesh.sever(error.what());
    throw;
  } catch (const c10::Error& error) {
    throw give_up(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw give_up(error.what());
  }
  mesh.on_sever([weak = std::weak_ptr(group)] {
    if (const auto alive = weak.lock()) alive->abort();
  });
  return [group](PerRank sends, PerRank receives) { group->exchange(sends, receives); };
}

}  // namespace tessera::zero

#else

namespace tessera::zero {

Transport nccl_transport(Mesh& /*mesh*/, at::Device /*device*/, int /*tag*/) { return {}; }

}  // namespace tessera::zero

#endif
