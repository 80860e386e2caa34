#include "zero/comm/mesh.h"

// LibTorch's headers show Gloo only under the macros that LibTorch itself was built with.
#define USE_DISTRIBUTED
#define USE_C10D_GLOO

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/comm/rendezvous.h"
#include "zero/comm/sockets.h"

namespace tessera::zero {
namespace {

/// A message up to this size, with its length, is shared in one exchange.
constexpr size_t kHeadBytes = 4096;
constexpr int kUnansweredTag = 1 << 30;

c10::intrusive_ptr<c10d::Backend> connect_gloo(const Meeting& meeting,
                                               const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(rendezvous.timeout);
  options->threads = 1;
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string named = interfaces != nullptr ? interfaces : "";
  options->devices.push_back(
      named.empty() ? Gloo::createDeviceForHostname(address_facing(meeting.address))
                    : Gloo::createDeviceForInterface(named.substr(0, named.find(','))));
  return c10::make_intrusive<Gloo>(meeting.store, rendezvous.rank, rendezvous.size, options);
}

at::Tensor bytes_from(std::string& text, size_t first) {
  if (first >= text.size()) return {};
  return at::from_blob(text.data() + first, {static_cast<int64_t>(text.size() - first)}, at::kByte);
}

std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace

Mesh::Mesh(const Rendezvous& rendezvous)
    : rank_(rendezvous.rank), size_(rendezvous.size), timeout_(rendezvous.timeout) {
  if (size_ == 1) return;
  Rendezvous settled = rendezvous;
  try {
    const Meeting meeting = meet(settled);
    store_ = meeting.store;
    gloo_ = connect_gloo(meeting, settled);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw PeerError(c10::str("rank ", rank_, " of ", size_, " could not join the others at ",
                             settled.host, ":", settled.port,
                             "; check that every rank has started and can reach that address (",
                             first_line(error), ")"));
  }
  const std::string place = rendezvous.shared_memory ? machine_identity() : "";
  if (std::ranges::count(share(place), place) != size_ || place.empty()) return;
  rings_ =
      SharedRings::connect(rank_, size_, [this](const std::string& own) { return share(own); });
}

Mesh::~Mesh() = default;

void Mesh::require_connection() {
  const std::lock_guard lock(mutex_);
  if (!severed_.empty()) throw PeerError(severed_);
}

void Mesh::exchange(int tag, PerRank sends, PerRank receives) {
  if (size_ == 1) return;
  if (!shares_memory(tag)) return exchange_over_gloo(tag, sends, receives);
  Transfer transfer = prepare(sends, receives);
  advance(tag, transfer, offload::Patience::until_done);
}

Mesh::Transfer Mesh::prepare(PerRank sends, PerRank receives) const {
  const auto buffers_of = [this](PerRank tensors) {
    std::vector<std::span<std::byte>> buffers(size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || !tensors[peer].defined()) continue;
      buffers[peer] = {static_cast<std::byte*>(tensors[peer].data_ptr()), tensors[peer].nbytes()};
    }
    return buffers;
  };
  return {buffers_of(sends), buffers_of(receives)};
}

bool Mesh::advance(int tag, Transfer& transfer, offload::Patience patience) {
  require_connection();
  if (patience == offload::Patience::none) {
    return rings_->advance(tag, transfer.sends, transfer.receives);
  }
  try {
    rings_->exchange(tag, transfer.sends, transfer.receives, timeout_);
  } catch (const SharedRings::Failure& failure) {
    fail(failure.peer, failure.silent);
  }
  return true;
}

void Mesh::exchange_over_gloo(int tag, PerRank sends, PerRank receives) {
  require_connection();
  std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works;
  int peer = 0;
  try {
    for (const bool receiving : {true, false}) {
      for (int distance = 1; distance < size_; ++distance) {
        peer = (rank_ + (receiving ? size_ - distance : distance)) % size_;
        std::vector<at::Tensor> tensor{(receiving ? receives : sends)[peer]};
        if (!tensor[0].defined() || tensor[0].numel() == 0) continue;
        works.emplace_back(
            peer, receiving ? gloo_->recv(tensor, peer, tag) : gloo_->send(tensor, peer, tag));
      }
    }
    for (const auto& work : works) {
      peer = work.first;
      work.second->wait(timeout_);
    }
  } catch (const std::exception& error) {
    fail(peer, first_line(error).find("Timed out") != std::string::npos);
  }
}

std::vector<std::string> Mesh::share(const std::string& message, int tag) {
  if (size_ == 1) return {message};
  std::vector<std::string> all(size_, std::string(kHeadBytes, '\0'));
  all[rank_] = pack(message.size()) + message;
  all[rank_].resize(std::max(kHeadBytes, all[rank_].size()));
  std::vector<at::Tensor> sends(size_, bytes_from(all[rank_], 0).narrow(0, 0, kHeadBytes));
  std::vector<at::Tensor> receives(size_);
  for (int peer = 0; peer < size_; ++peer) receives[peer] = bytes_from(all[peer], 0);
  exchange(tag, sends, receives);

  for (int peer = 0; peer < size_; ++peer) {
    size_t length = 0;
    unpack(all[peer], length);
    all[peer].resize(sizeof(length) + length);
    receives[peer] = bytes_from(all[peer], kHeadBytes);
  }
  sends.assign(size_, receives[rank_]);
  exchange(tag, sends, receives);
  for (std::string& each : all) each.erase(0, sizeof(size_t));
  return all;
}

void Mesh::sever(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (size_ == 1 || !severed_.empty()) return;
    severed_ = reason;
  }
  if (rings_) rings_->leave();
  // Gloo offers no abort, but a receive that times out closes every connection.
  std::vector<at::Tensor> never{at::empty({1}, at::kByte)};
  for (int peer = 0; peer < size_; ++peer) {
    try {
      if (peer != rank_)
        gloo_->recv(never, peer, kUnansweredTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // As intended.
    }
  }
}

void Mesh::fail(int peer, bool silent) {
  const double seconds = std::chrono::duration<double>(timeout()).count();
  sever(silent ? c10::str("rank ", rank_, " waited ", seconds, " s for rank ", peer,
                          ", which has stalled or has not reached this call; if it is only slow, "
                          "raise WorldOptions::timeout")
               : c10::str("rank ", rank_, " lost rank ", peer,
                          ", which has ended, failed or lost another rank; see its output"));
  const std::lock_guard lock(mutex_);
  throw PeerError(severed_);
}

}  // namespace tessera::zero
