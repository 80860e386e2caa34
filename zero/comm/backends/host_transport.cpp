#include "zero/comm/backends/host_transport.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <limits>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "offload/host/limits.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

/// A message up to this size, with its length, travels in one piece.
constexpr size_t kHeadBytes = 512;
/// c10d hands a time-out to poll() as an int, and adds it to clocks that count nanoseconds.
constexpr std::chrono::milliseconds kLongestTimeout(std::numeric_limits<int>::max());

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
  Meeting meeting;  // Rank 0's store must last until every rank has read from it.
  try {
    meeting = meet(settled);
    tcp_ = std::make_unique<TcpLinks>(meeting, settled);
    watch_ = std::make_unique<RankWatch>(*tcp_, rank_, size_);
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
  Transfer transfer = prepare(sends, receives);
  complete(tag, transfer, 0);
}

void HostTransport::complete(int tag, Transfer& transfer, int64_t number) {
  require_connection();
  bool has_napped = false;
  const OnNap on_nap = [&](int awaited) {
    if (const std::optional<Blame> blame = watch_->heard(number)) fail(*blame);
    watch_->note_wait(tag, awaited);
    has_napped = true;
  };
  try {
    if (shares_memory(tag)) {
      rings_->exchange(tag, transfer.sends, transfer.receives, timeout_, on_nap);
    } else {
      tcp_->exchange(tag, transfer.sends, transfer.receives, timeout_, on_nap,
                     [this](int rank) { return watch_->is_there(rank); });
    }
  } catch (const LinkFailure& failure) {
    fail(watch_->investigate(failure));
  } catch (const Error& error) {
    abort(c10::str("rank ", rank_, " failed in an exchange: ", error.what()));
    throw;
  }
  if (has_napped) watch_->end_wait(tag);
}

HostTransport::Transfer HostTransport::prepare(PerRank sends, PerRank receives) const {
  const auto buffers_of = [this](PerRank tensors) {
    std::vector<std::span<std::byte>> buffers(size_);
    for (int peer = 0; peer < std::ssize(tensors); ++peer) {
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
  complete(tag, transfer, 0);
  return true;
}

std::string HostTransport::swap_messages(int tag, const std::string& message, int to, int from,
                                         int64_t number) {
  std::string sent = pack(message);
  sent.resize(std::max(kHeadBytes, sent.size()));
  std::string received(kHeadBytes, '\0');
  const auto move = [&](size_t begin, size_t end) {
    const auto part = [&](std::string& text) {
      const size_t first = std::min(begin, text.size());
      return std::as_writable_bytes(std::span(text))
          .subspan(first, std::min(end, text.size()) - first);
    };
    Transfer transfer = prepare({}, {});
    transfer.sends[to] = part(sent);
    transfer.receives[from] = part(received);
    complete(tag, transfer, number);
  };
  move(0, kHeadBytes);
  size_t length = 0;
  unpack(received, length);
  received.resize(sizeof(length) + length);
  move(kHeadBytes, SIZE_MAX);
  ++control_messages_;
  return received.erase(0, sizeof(length));
}

// Bruck's all-gather: `known` has the messages of the ranks from this one on, and doubles each
// time.
std::vector<std::string> HostTransport::share(const std::string& message, int tag) {
  std::vector<std::string> known{message};
  const int64_t number = tag == 0 && size_ > 1 ? watch_->count_exchange() : 0;
  for (int distance = 1; distance < size_; distance *= 2) {
    const std::vector lacking(known.begin(), known.begin() + std::min(distance, size_ - distance));
    std::vector<std::string> further;
    unpack(swap_messages(tag, pack(lacking), (rank_ - distance + size_) % size_,
                         (rank_ + distance) % size_, number),
           further);
    std::ranges::move(further, std::back_inserter(known));
  }
  std::ranges::rotate(known, known.end() - rank_);
  return known;
}

void HostTransport::release(int tag) {
  if (tcp_) tcp_->release(tag);
}

void HostTransport::abort(const std::string& reason, bool timed_out) {
  std::unique_lock lock(mutex_);
  if (size_ == 1 || !aborted_.empty()) return;
  aborted_ = reason;
  const std::vector<std::function<void()>> releases = std::exchange(releases_, {});
  lock.unlock();
  watch_->give_up(timed_out);
  if (rings_) rings_->leave();
  tcp_->leave();
  // NCCL's abort of one communicator may wait for a kernel of another.
  std::vector<std::jthread> others;
  for (size_t i = 1; i < releases.size(); ++i) others.emplace_back(releases[i]);
  if (!releases.empty()) releases.front()();
}

void HostTransport::on_abort(std::function<void()> release) {
  std::unique_lock lock(mutex_);
  if (aborted_.empty()) return releases_.push_back(std::move(release));
  lock.unlock();
  release();
}

void HostTransport::fail(Blame blame) {
  const double seconds = std::chrono::duration<double>(timeout()).count();
  abort(blame.waiter >= 0
            ? c10::str("rank ", blame.waiter, " waited ", seconds, " s for rank ", blame.rank,
                       ", which has stalled or has not reached this call; if it is only slow, "
                       "raise WorldOptions::timeout or the command's --timeout")
            : c10::str("rank ", rank_, " lost rank ", blame.rank,
                       ", which has ended, failed or lost another rank; see its output"));
  const std::lock_guard lock(mutex_);
  throw PeerError(aborted_);
}

}  // namespace tessera::zero
