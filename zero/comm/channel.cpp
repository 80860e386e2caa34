#include "zero/comm/channel.h"

#include <ATen/ops/empty_like.h>

#include <utility>

#include "zero/comm/nccl.h"

namespace tessera::zero {
namespace {

/// For accelerators that have no collectives of their own.
void exchange_through_host(Mesh& mesh, int tag, PerRank sends, PerRank receives) {
  std::vector<at::Tensor> out(mesh.size());
  std::vector<at::Tensor> in(mesh.size());
  for (int peer = 0; peer < mesh.size(); ++peer) {
    if (peer == mesh.rank()) continue;
    if (sends[peer].defined()) out[peer] = sends[peer].cpu();
    if (receives[peer].defined()) in[peer] = at::empty_like(receives[peer], at::kCPU);
  }
  mesh.exchange(tag, out, in);
  for (int peer = 0; peer < mesh.size(); ++peer) {
    if (in[peer].defined()) receives[peer].copy_(in[peer]);
  }
}

Transport choose_transport(Mesh& mesh, at::Device device, int tag) {
  if (device.is_cpu() || mesh.size() == 1) {
    return [&mesh, tag](PerRank sends, PerRank receives) { mesh.exchange(tag, sends, receives); };
  }
  if (device.is_cuda()) {
    if (Transport nccl = nccl_transport(mesh, device, tag)) return nccl;
  }
  return [&mesh, tag](PerRank sends, PerRank receives) {
    exchange_through_host(mesh, tag, sends, receives);
  };
}

}  // namespace

Channel::Channel(Mesh& mesh, at::Device device, int tag)
    : mesh_(mesh),
      device_(device),
      transport_(choose_transport(mesh, device, tag)),
      queue_(device, offload::Queue::Issue::from_thread) {}

offload::Fence Channel::run(std::function<void()> work, std::vector<offload::Fence> after) {
  after.push_back(offload::Fence::now(device_));
  auto guarded = [this, work = std::move(work), after = std::move(after)] {
    try {
      for (const offload::Fence& fence : after) fence.join(device_);
      work();
    } catch (const std::exception& error) {
      mesh_.sever(c10::str("rank ", mesh_.rank(), " failed in a collective: ", error.what()));
      throw;
    }
  };
  return queue_.run(std::move(guarded));
}

}  // namespace tessera::zero
