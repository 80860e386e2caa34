#include "zero/comm/nccl.h"

#ifdef USE_C10D_NCCL

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <exception>
#include <memory>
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

/// Sends a byte to each rank and receives one from each.
void greet_all(int size, at::Device device, const Transport& transport) {
  transport(std::vector(size, at::zeros({1}, at::dtype(at::kByte).device(device))),
            at::empty({size, 1}, at::dtype(at::kByte).device(device)).unbind());
}

class NcclGroup {
 public:
  NcclGroup(const Mesh& mesh, at::Device device, int tag) : device_(device) {
    const c10::DeviceGuard on_device(device);
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = mesh.timeout();
    options->group_name = c10::str("tessera_nccl_", tag);
    group_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(
        c10::make_intrusive<c10d::PrefixStore>(options->group_name, mesh.store()), mesh.rank(),
        mesh.size(), options);
    // Otherwise the first batch would create the communicator, and wait for ranks that are not in
    // it.
    group_->setBoundDeviceId(device);
    group_->eagerConnectSingleDevice(device);
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  // An orderly end delivers what is still on its way, but may wait for the other ranks.
  ~NcclGroup() {
    try {
      std::uncaught_exceptions() == 0 ? group_->shutdown() : group_->abort();
    } catch (const std::exception&) {
      // The device has failed, or has gone at exit. The group's destructor would try again.
      group_.release();
    }
  }

  // One batch, so that the order of sends and receives cannot deadlock. c10d runs it on a stream of
  // its own, after what the current stream has been given.
  void exchange(PerRank sends, PerRank receives) const {
    const c10::DeviceGuard on_device(device_);
    std::vector<Message> outgoing = messages(sends);
    std::vector<Message> incoming = messages(receives);
    if (outgoing.empty() && incoming.empty()) return;
    group_->startCoalescing();
    for (Message& message : incoming) group_->recv(message.bytes, message.peer, /*tag=*/0);
    for (Message& message : outgoing) group_->send(message.bytes, message.peer, /*tag=*/0);
    // Given no time-out, it is the current stream that waits and not the host.
    if (const auto work = group_->endCoalescing()) work->wait();
  }

 private:
  struct Message {
    int peer;
    std::vector<at::Tensor> bytes;
  };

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

  at::Device device_;
  c10::intrusive_ptr<c10d::Backend> group_;
};

}  // namespace

Transport nccl_transport(Mesh& mesh, at::Device device, int tag) {
  require_libtorchs_nccl_header();
  // NCCL connects without a time-out, so first see over the mesh that every rank has come.
  greet_all(mesh.size(), at::kCPU,
            [&](PerRank sends, PerRank receives) { mesh.exchange(tag, sends, receives); });
  try {
    if (!device.has_index())
      device.set_index(c10::impl::VirtualGuardImpl(at::kCUDA).getDevice().index());
    Transport transport = [group = std::make_shared<NcclGroup>(mesh, device, tag)](
                              PerRank sends, PerRank receives) {
      group->exchange(sends, receives);
    };
    // It links two ranks, and takes the memory for that, when they first exchange.
    greet_all(mesh.size(), device, transport);
    return transport;
  } catch (const c10::Error& error) {
    const std::string reason =
        c10::str("rank ", mesh.rank(), " could not start NCCL on ", device,
                 "; each rank needs a GPU of its own, and NCCL_DEBUG=INFO shows more (",
                 error.what_without_backtrace(), ")");
    mesh.sever(reason);
    throw PeerError(reason);
  }
}

}  // namespace tessera::zero

#else

namespace tessera::zero {

Transport nccl_transport(Mesh& /*mesh*/, at::Device /*device*/, int /*tag*/) { return {}; }

}  // namespace tessera::zero

#endif
