#include "zero/comm/channel.h"

#include <ATen/ops/empty_like.h>

#include <utility>

#include "zero/comm/nccl_link.h"
#include "zero/intercept/intercept.h"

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

}  // namespace

Channel::Channel(Mesh& mesh, at::Device device, int tag)
    : mesh_(mesh),
      tag_(tag),
      device_(device),
      nccl_(device.is_cuda() && mesh.size() > 1 ? NcclLink::connect(mesh, device, tag) : nullptr),
      // The other ranks wait for what runs here.
      queue_(device, offload::Queue::Issue::from_thread, offload::Queue::Priority::urgent) {}

Channel::~Channel() = default;

void Channel::exchange(PerRank sends, PerRank receives) const {
  if (nccl_) return nccl_->exchange(sends, receives);
  if (device_.is_cpu() || mesh_.size() == 1) return mesh_.exchange(tag_, sends, receives);
  exchange_through_host(mesh_, tag_, sends, receives);
}

void Channel::close() noexcept {
  try {
    queue_.finish(at::kCPU);
  } catch (...) {
    // The work has severed the mesh.
  }
  if (nccl_) nccl_->close();
}

template <class Work>
auto Channel::guarded(const Work& work) {
  const PauseInterception pause;  // It may be on the caller's thread.
  try {
    return work();
  } catch (const std::exception& error) {
    mesh_.sever(c10::str("rank ", mesh_.rank(), " failed in a collective: ", error.what()));
    throw;
  }
}

offload::Fence Channel::run(std::function<void()> work, std::vector<offload::Fence> after) {
  after.push_back(offload::Fence::now(device_));
  return queue_.run([this, work = std::move(work), after = std::move(after)] {
    guarded([&] {
      for (const offload::Fence& fence : after) fence.join(device_);
      work();
    });
  });
}

offload::Fence Channel::run_staged(Rounds rounds) {
  return queue_.run_staged([this, rounds = std::move(rounds), exchange = std::optional<Exchange>(),
                            transfer = Mesh::Transfer()](offload::Patience patience) mutable {
    return guarded([&] {
      while (!exchange || mesh_.size() == 1 || mesh_.advance(tag_, transfer, patience)) {
        exchange = rounds();
        if (!exchange) return true;
        transfer = mesh_.prepare(exchange->sends, exchange->receives);
      }
      return false;
    });
  });
}

}  // namespace tessera::zero
