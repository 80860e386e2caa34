#include "zero/comm/backends/gloo_backend.h"

// LibTorch's headers show Gloo only under the macros that LibTorch itself was built with.
#define USE_DISTRIBUTED
#define USE_C10D_GLOO

#include <ATen/ops/empty.h>

#include <exception>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <vector>

#include "zero/comm/backends/c10d_group.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {
namespace {

using Gloo = c10d::ProcessGroupGloo;

/// Gloo offers no abort, but a receive that times out closes every connection.
void abort_gloo(Gloo& group) {
  constexpr int kUnansweredTag = 1 << 30;
  const BlockSigpipe quiet;
  std::vector<at::Tensor> never{at::empty({1}, at::kByte)};
  for (int peer = 0; peer < group.getSize(); ++peer) {
    if (peer == group.getRank()) continue;
    try {
      group.recv(never, peer, kUnansweredTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // As intended.
    }
  }
}

}  // namespace

std::unique_ptr<Group> connect_gloo(HostTransport& transport, int tag) {
  const auto connect = [&transport, tag](const Partition& ranks) {
    const auto from_rank_0 = [&](void* data, size_t bytes) {
      transport.share({static_cast<char*>(data), bytes}, tag)[0].copy(static_cast<char*>(data),
                                                                      bytes);
    };
    Rendezvous rendezvous{.rank = transport.rank(),
                          .size = transport.size(),
                          .host = transport.address(),
                          .broadcast = from_rank_0,
                          .timeout = transport.timeout()};
    const Meeting meeting = meet(rendezvous);
    const BlockSigpipe quiet;
    const auto options = Gloo::Options::create(transport.timeout());
    options->threads = 1;
    options->devices.push_back(Gloo::createDeviceForHostname(transport.address()));
    const auto store =
        c10::make_intrusive<c10d::PrefixStore>(c10::str(ranks.part()), meeting.store);
    const auto group = c10::make_intrusive<Gloo>(store, ranks.place(), ranks.size(), options);
    transport.on_abort([group] { abort_gloo(*group); });
    transport.share("", tag);  // Rank 0 may then close the store.
    return c10::intrusive_ptr<c10d::Backend>(group);
  };
  return std::make_unique<C10dGroup>(connect(transport.everyone()), transport, tag, connect);
}

}  // namespace tessera::zero
