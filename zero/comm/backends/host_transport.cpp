#include "zero/comm/backends/host_transport.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <limits>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "offload/host/limits.h"
#include "tessera/error.h"
#include "zero/comm/backends/gloo_link.h"
#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

/// A message up to this size, with its length, is shared in one exchange.
constexpr size_t kHeadBytes = 4096;
/// c10d hands a time-out to poll() as an int, and adds it to clocks that count nanoseconds.
constexpr std::chrono::milliseconds kLongestTimeout(std::numeric_limits<int>::max());

at::Tensor bytes_from(std::string& text, size_t first) {
  if (first >= text.size()) return {};
  return at::from_blob(text.data() + first, {static_cast<int64_t>(text.size() - first)}, at::kByte);
}

std::string first_line(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace

HostTransport::HostTransport(const Rendezvous& rendezvous)
    : rank_(rendezvous.rank), size_(rendezvous.size) {
  set_timeout(rendezvous.timeout);
  if (size_ == 1) return;
  Rendezvous settled = rendezvous;
  settled.timeout = timeout_;
  try {
    const Meeting meeting = meet(settled);
    store_ = meeting.store;
    gloo_ = std::make_unique<GlooLink>(meeting, settled);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw PeerError(c10::str("rank ", rank_, " of ", size_, " could not join the others at ",
                             settled.host, ":", settled.port,
                             "; check that every rank has started and can reach that address (",
                             first_line(error), ")"));
  }
  const Share with_all = [this](const std::string& own) { return share(own); };
  neighbours_ = find_neighbours(rank_, with_all);
  const bool wanted = rendezvous.shared_memory && is_one_machine();
  if (std::ranges::count(share(wanted ? "yes" : "no"), "yes") != size_) return;
  const bool has_core = neighbours_.sharers_of_cores <= offload::usable_cores();
  rings_ = SharedRings::connect(
      rank_, size_, has_core ? SharedRings::Waiting::spins_first : SharedRings::Waiting::sleeps,
      with_all);
}

HostTransport::~HostTransport() = default;

void HostTransport::set_timeout(std::chrono::milliseconds timeout) {
  // To c10d, 0 means no limit in some calls and no patience in others.
  if (size_ > 1 && timeout.count() <= 0) {
    throw UsageError(c10::str("WorldOptions::timeout is ", timeout.count(),
                              " ms; it must be positive, and milliseconds::max() waits longest"));
  }
  timeout_ = std::min(timeout, kLongestTimeout);
}

void HostTransport::require_connection() {
  const std::lock_guard lock(mutex_);
  if (!aborted_.empty()) throw PeerError(aborted_);
}

void HostTransport::exchange(int tag, PerRank sends, PerRank receives) {
  if (size_ == 1) return;
  if (shares_memory(tag)) {
    Transfer transfer = prepare(sends, receives);
    advance(tag, transfer, offload::Patience::until_done);
    return;
  }
  require_connection();
  try {
    gloo_->exchange(tag, sends, receives, timeout_);
  } catch (const LinkFailure& failure) {
    fail(failure);
  }
}

HostTransport::Transfer HostTransport::prepare(PerRank sends, PerRank receives) const {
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

bool HostTransport::advance(int tag, Transfer& transfer, offload::Patience patience) {
  require_connection();
  if (patience == offload::Patience::none) {
    return rings_->advance(tag, transfer.sends, transfer.receives);
  }
  try {
    rings_->exchange(tag, transfer.sends, transfer.receives, timeout_);
  } catch (const LinkFailure& failure) {
    fail(failure);
  }
  return true;
}

std::vector<std::string> HostTransport::share(const std::string& message, int tag) {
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

void HostTransport::abort(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (size_ == 1 || !aborted_.empty()) return;
  aborted_ = reason;
  const std::vector<std::function<void()>> releases = std::exchange(releases_, {});
  lock.unlock();
  if (rings_) rings_->leave();
  gloo_->leave();
  for (const auto& release : releases) release();
}

void HostTransport::on_abort(std::function<void()> release) {
  std::unique_lock lock(mutex_);
  if (aborted_.empty()) return releases_.push_back(std::move(release));
  lock.unlock();
  release();
}

void HostTransport::fail(const LinkFailure& failure) {
  const auto [peer, silent] = failure;
  const double seconds = std::chrono::duration<double>(timeout()).count();
  abort(silent ? c10::str("rank ", rank_, " waited ", seconds, " s for rank ", peer,
                          ", which has stalled or has not reached this call; if it is only slow, "
                          "raise WorldOptions::timeout or the command's --timeout")
               : c10::str("rank ", rank_, " lost rank ", peer,
                          ", which has ended, failed or lost another rank; see its output"));
  const std::lock_guard lock(mutex_);
  throw PeerError(aborted_);
}

}  // namespace tessera::zero
