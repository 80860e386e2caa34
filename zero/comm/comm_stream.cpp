#include "zero/comm/comm_stream.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "tessera/error.h"
#include "zero/comm/backends/gloo_backend.h"
#include "zero/comm/backends/host_group.h"
#include "zero/comm/backends/nccl_backend.h"
#include "zero/comm/launch_order.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

/// Collective.
bool wants_gloo_collectives(HostTransport& transport, int tag) {
  const char* variable = std::getenv("TESSERA_CPU_BACKEND");
  const std::string own = variable != nullptr ? variable : "";
  if ((own.empty() || own == "gloo") &&
      std::ranges::count(transport.share(own, tag), own) == transport.size()) {
    return !own.empty();
  }
  throw UsageError("TESSERA_CPU_BACKEND is \"" + own +
                   "\"; on all ranks, unset it or make it gloo");
}

/// Collective. Null where the transport serves the device.
std::unique_ptr<Group> connect_library(HostTransport& transport, at::Device device, int tag) {
  if (transport.size() == 1) return nullptr;
  if (device.is_cuda()) return connect_nccl(transport, device, tag);
  if (!device.is_cpu() || !wants_gloo_collectives(transport, tag)) return nullptr;
  return connect_gloo(transport, tag);
}

}  // namespace

CommStream::CommStream(HostTransport& transport, at::Device device, int tag)
    : transport_(transport),
      tag_(tag),
      device_(device),
      group_(connect_library(transport, device, tag)),
      has_library_(group_ != nullptr),
      // The other ranks wait for what runs here.
      stream_(device, offload::Stream::Issue::from_thread, offload::Stream::Priority::urgent) {
  if (!has_library_) group_ = std::make_unique<HostGroup>(transport, tag);
}

void CommStream::connect(const Partition& partition) {
  if (has_library_) group_->part(partition);
}

void CommStream::close() noexcept {
  try {
    stream_.finish(at::kCPU);
  } catch (...) {
    // The work has aborted the transport.
  }
  group_->close();
}

template <class Work>
auto CommStream::guarded(const Work& work) {
  const PauseInterception pause;  // It may be on the caller's thread.
  try {
    return work();
  } catch (const std::exception& error) {
    transport_.abort(
        c10::str("rank ", transport_.rank(), " failed in a collective: ", error.what()));
    throw;
  }
}

std::function<void()> CommStream::job(std::function<void(Group&)> work,
                                      std::vector<offload::Event> after) {
  if (launches_kernels()) BackgroundLaunch::await_others(this);
  after.push_back(offload::Event::now(device_));
  return [this, work = std::move(work), after = std::move(after)] {
    guarded([&] {
      for (const offload::Event& event : after) event.join(device_);
      work(*group_);
    });
  };
}

offload::Event CommStream::run(std::function<void(Group&)> work,
                               std::vector<offload::Event> after) {
  return stream_.run(job(std::move(work), std::move(after)));
}

offload::Event CommStream::run_in_background(std::function<void(Group&)> work,
                                             std::vector<offload::Event> after) {
  std::function<void()> whole = job(std::move(work), std::move(after));
  auto launch = launches_kernels() ? std::make_shared<BackgroundLaunch>(*this) : nullptr;
  return background_ = stream_.run_in_background(
             [whole = std::move(whole), launch = std::move(launch)] { whole(); });
}

offload::Event CommStream::run_staged(Rounds rounds) {
  struct Progress {
    bool more = true;
    std::optional<HostTransport::Transfer> transfer;
    std::vector<at::Tensor> tensors;  ///< Of that transfer.
  };
  auto stages = [this, rounds = std::move(rounds),
                 progress = Progress()](offload::Patience patience) mutable {
    const auto start = [this, &progress](PerRank sends, PerRank receives) {
      if (transport_.size() == 1) return;
      progress.transfer = transport_.prepare(sends, receives);
      progress.tensors.assign(sends.begin(), sends.end());
      progress.tensors.insert(progress.tensors.end(), receives.begin(), receives.end());
    };
    HostGroup deferring(transport_.machines(), start);
    return guarded([&] {
      while (!progress.transfer || transport_.advance(tag_, *progress.transfer, patience)) {
        progress.transfer.reset();
        if (!progress.more) return true;
        progress.more = rounds(deferring);
      }
      return false;
    });
  };
  return stream_.run_staged(std::move(stages));
}

}  // namespace tessera::zero
