#include "zero/comm/backends/gloo_link.h"

// LibTorch's headers show Gloo only under the macros that LibTorch itself was built with.
#define USE_DISTRIBUTED
#define USE_C10D_GLOO

#include <ATen/ops/empty.h>

#include <cstdlib>
#include <exception>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <utility>
#include <vector>

#include "zero/comm/sockets.h"

namespace tessera::zero {
namespace {

constexpr int kUnansweredTag = 1 << 30;

}  // namespace

GlooLink::GlooLink(const Meeting& meeting, const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  const BlockSigpipe quiet;
  const auto options = Gloo::Options::create(rendezvous.timeout);
  options->threads = 1;
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string named = interfaces != nullptr ? interfaces : "";
  options->devices.push_back(
      named.empty() ? Gloo::createDeviceForHostname(address_facing(meeting.address))
                    : Gloo::createDeviceForInterface(named.substr(0, named.find(','))));
  group_ = c10::make_intrusive<Gloo>(meeting.store, rendezvous.rank, rendezvous.size, options);
}

GlooLink::~GlooLink() = default;

void GlooLink::exchange(int tag, PerRank sends, PerRank receives,
                        std::chrono::milliseconds timeout) {
  const BlockSigpipe quiet;
  const int size = group_->getSize();
  std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works;
  int peer = 0;
  try {
    for (const bool receiving : {true, false}) {
      for (int distance = 1; distance < size; ++distance) {
        peer = (group_->getRank() + (receiving ? size - distance : distance)) % size;
        std::vector<at::Tensor> tensor{(receiving ? receives : sends)[peer]};
        if (!tensor[0].defined() || tensor[0].numel() == 0) continue;
        works.emplace_back(
            peer, receiving ? group_->recv(tensor, peer, tag) : group_->send(tensor, peer, tag));
      }
    }
    for (const auto& work : works) {
      peer = work.first;
      work.second->wait(timeout);
    }
  } catch (const std::exception& error) {
    // Gloo has one type for all failures. The words are those of its UnboundBuffer.
    const bool silent = std::string_view(error.what()).find("Timed out") != std::string_view::npos;
    leave();  // While what is still posted has its buffers.
    throw LinkFailure{peer, silent};
  }
}

// Gloo offers no abort, but a receive that times out closes every connection.
void GlooLink::leave() {
  const BlockSigpipe quiet;
  std::vector<at::Tensor> never{at::empty({1}, at::kByte)};
  for (int peer = 0; peer < group_->getSize(); ++peer) {
    if (peer == group_->getRank()) continue;
    try {
      group_->recv(never, peer, kUnansweredTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // As intended.
    }
  }
}

}  // namespace tessera::zero
