#include "zero/communicator.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "offload/compute.h"

namespace tessera::zero {
namespace {

/// Through shared memory, what one exchange brings should still be in the cache when it is summed.
constexpr int64_t kHostRoundNumel = 1 << 19;

at::Tensor cut(const Piece& piece, Range part) {
  return piece.values.narrow(0, part.begin - piece.range.begin, part.size());
}

/// The first piece that ends after `position`.
Pieces::const_iterator piece_from(const Pieces& pieces, int64_t position) {
  return std::ranges::upper_bound(pieces, position, {},
                                  [](const Piece& piece) { return piece.range.end; });
}

int64_t round_numel_of(const Plan& plan, int ranks, const Channel& channel) {
  const int64_t share = (plan.unit_numel / ranks / kAlignment + 1) * kAlignment;
  // However small the units, a large tensor should not take thousands of exchanges.
  constexpr int64_t kLeast = 1 << 12;
  return std::max(kLeast, channel.stages() ? std::min(share, kHostRoundNumel) : share);
}

/// Work with at most one exchange, at its end.
template <class Work>
Rounds once(Work work) {
  return [work = std::move(work), begun = false]() mutable -> std::optional<Exchange> {
    if (std::exchange(begun, true)) return {};
    return work();
  };
}

}  // namespace

/// The rounds of one `reduce`.
class Communicator::Reduction {
 public:
  Reduction(Communicator& owner, Unit& unit, std::shared_ptr<const Pieces> pieces,
            at::ScalarType wire, std::vector<float> factors, bool keep)
      : owner_(owner),
        unit_(unit),
        pieces_(std::move(pieces)),
        wire_(wire),
        factors_(std::move(factors)),
        keep_(keep) {}

  std::optional<Exchange> operator()() {
    if (!round_.empty()) add_up();
    round_ = {round_.end, std::min(round_.end + owner_.round_numel_, unit_.shard(0).end)};
    if (round_.empty()) return {};
    Exchange exchange{std::vector<at::Tensor>(owner_.size_), std::vector<at::Tensor>(owner_.size_)};
    for (int rank = 0; rank < owner_.size_; ++rank) {
      if (rank == owner_.rank_) continue;
      if (factors_[owner_.rank_] != 0) {
        exchange.sends[rank] = owner_.outgoing(*pieces_, part_of(rank), wire_, rank);
      }
      if (factors_[rank] != 0) exchange.receives[rank] = inbox(rank);
    }
    return exchange;
  }

 private:
  Range part_of(int rank) const {
    const int64_t begin = unit_.shard(rank).begin;
    return {begin + round_.begin, begin + round_.end};
  }

  at::Tensor inbox(int rank) { return owner_.box(owner_.inboxes_, rank, wire_, round_.size()); }

  void add_up() {
    const Range own = part_of(owner_.rank_);
    std::vector<Pieces> received(owner_.size_);
    std::vector<Addend> addends;
    for (int rank = 0; rank < owner_.size_; ++rank) {
      if (factors_[rank] == 0) continue;
      if (rank != owner_.rank_) received[rank].push_back({own, inbox(rank)});
      addends.push_back({rank == owner_.rank_ ? pieces_.get() : &received[rank], factors_[rank]});
    }
    owner_.deposit(unit_, own, keep_, std::move(addends));
  }

  Communicator& owner_;
  Unit& unit_;
  std::shared_ptr<const Pieces> pieces_;
  at::ScalarType wire_;
  std::vector<float> factors_;
  bool keep_;
  Range round_;  ///< Within each shard.
};

Communicator::Communicator(Ranks& ranks, const Plan& plan, offload::Store& store)
    : rank_(ranks.rank()),
      size_(ranks.size()),
      channel_(ranks.channel(plan.device)),
      store_(store),
      round_numel_(round_numel_of(plan, size_, channel_)),
      outboxes_(size_),
      inboxes_(size_) {}

offload::Fence Communicator::reduce(Unit& unit, std::shared_ptr<const Pieces> pieces,
                                    at::ScalarType wire, std::vector<float> factors, bool keep) {
  // The gradients are made here, in the order of the stream that updates from them.
  return run("reduce", unit, &unit.gradients(),
             Reduction(*this, unit, std::move(pieces), wire, std::move(factors), keep));
}

offload::Fence Communicator::hold(Unit& unit, std::shared_ptr<const Pieces> pieces, float factor,
                                  bool keep_own, Pieces held, bool keep_held) {
  auto work = [=, this, &unit, pieces = std::move(pieces), held = std::move(held)] {
    const std::vector<Addend> addends{{pieces.get(), factor}};
    for (const Piece& out : held) add(out, keep_held, addends);
    for (const Range& part : unit.shard(rank_).chunks(round_numel_)) {
      deposit(unit, part, keep_own, addends);
    }
    return std::nullopt;
  };
  return run("accumulate", unit, &unit.gradients(), std::move(work));
}

offload::Fence Communicator::all_gather(const Unit& unit, const at::Tensor& whole,
                                        std::vector<offload::Fence> after) {
  const auto work = [this, &unit, whole] { return exchange_of_shards(unit, whole); };
  return run("all-gather", unit, nullptr, once(work), std::move(after));
}

offload::Fence Communicator::gather_weights(Unit& unit, const at::Tensor& whole) {
  return run("gather", unit, &unit.weights(), once([this, &unit, whole] {
               unit.weights().read(unit.owned(), cut({unit.whole(), whole}, unit.owned()));
               return exchange_of_shards(unit, whole);
             }));
}

offload::Fence Communicator::keep_weights(Unit& unit, const at::Tensor& whole) {
  return run("write back", unit, &unit.weights(), [&unit, whole] {
    unit.weights().write(unit.owned(), cut({unit.whole(), whole}, unit.owned()));
    return std::nullopt;
  });
}

offload::Fence Communicator::run(const char* verb, const Unit& unit, const offload::Array* touched,
                                 Rounds rounds, std::vector<offload::Fence> after) {
  const offload::StoreOptions& options = store_.options();
  std::ranges::move(std::exchange(followed_, {}).fences_of_others(), std::back_inserter(after));
  const bool waits = !after.empty() || (touched != nullptr && !touched->rests_on(at::kCPU));
  // A trace has one span for the whole.
  if (channel_.stages() && !waits && !options.spans && !options.synchronous) {
    return channel_.run_staged(std::move(rounds));
  }
  auto traced = [this, verb, &unit, &options, rounds = std::move(rounds)] {
    timed(options.spans, offload::Lane::collectives, verb, unit.name(), unit.bytes(), [&] {
      while (const auto exchange = rounds()) channel_.exchange(exchange->sends, exchange->receives);
      if (options.synchronous) offload::Fence::now(options.device).wait();
    });
  };
  offload::Fence done = channel_.run(std::move(traced), std::move(after));
  if (options.synchronous) done.wait();
  return done;
}

void Communicator::catch_up() {
  std::vector<offload::Fence> after = followed_.fences_of_others();
  if (after.empty()) return;
  followed_.clear();
  channel_.run([] {}, std::move(after));
}

Exchange Communicator::exchange_of_shards(const Unit& unit, const at::Tensor& whole) const {
  std::vector<at::Tensor> shards(size_);
  for (int rank = 0; rank < size_; ++rank) {
    shards[rank] = cut({unit.whole(), whole}, unit.shard(rank));
  }
  return {std::vector(size_, shards[rank_]), shards};
}

void Communicator::add(const Piece& out, bool keep, const std::vector<Addend>& addends) const {
  std::vector<offload::TensorSum> sums;
  // One sum for each stretch in which no piece begins or ends.
  for (Range part{out.range.begin, out.range.end}; !part.empty();
       part = {part.end, out.range.end}) {
    std::vector<std::pair<const Piece*, float>> present;
    for (const Addend& addend : addends) {
      const auto piece = piece_from(*addend.pieces, part.begin);
      if (piece == addend.pieces->end()) continue;
      const bool begun = piece->range.begin <= part.begin;
      part.end = std::min(part.end, begun ? piece->range.end : piece->range.begin);
      if (begun) present.emplace_back(&*piece, addend.factor);
    }
    if (keep && present.empty()) continue;
    offload::TensorSum& sum = sums.emplace_back(offload::TensorSum{.out = cut(out, part)});
    if (keep) sum.terms.push_back({sum.out});
    for (const auto& [piece, factor] : present) sum.terms.push_back({cut(*piece, part), factor});
  }
  // Staged work shares the caller's team of threads, which restarts whenever its size changes.
  offload::weighted_sum(sums, channel_.stages() ? at::get_num_threads() : store_.options().threads);
}

void Communicator::deposit(Unit& unit, Range part, bool keep, std::vector<Addend> addends) {
  offload::Array& gradients = unit.gradients();
  if (gradients.rests_on(channel_.device())) return add({part, gradients[part]}, keep, addends);
  // What leaves the device is a mean, which the model's dtype can hold, and is scaled on arrival.
  float total = 0;
  for (const Addend& addend : addends) total += addend.factor;
  for (Addend& addend : addends) addend.factor /= total;
  const at::Tensor mean = box(outboxes_, rank_, unit.plan().dtype, part.size());
  add({part, mean}, /*keep=*/false, addends);
  gradients.accumulate(part, mean, total, keep);
}

at::Tensor Communicator::outgoing(const Pieces& pieces, Range part, at::ScalarType wire, int peer) {
  const auto first = piece_from(pieces, part.begin);
  if (first != pieces.end() && (first->range & part) == part &&
      first->values.scalar_type() == wire) {
    return cut(*first, part);
  }
  at::Tensor packed = box(outboxes_, peer, wire, part.size());
  add({part, packed}, /*keep=*/false, {{&pieces, 1}});
  return packed;
}

at::Tensor Communicator::box(std::vector<at::Tensor>& boxes, int rank, at::ScalarType dtype,
                             int64_t numel) {
  if (!boxes[rank].defined()) {
    boxes[rank] =
        store_.ledger().allocate(MemoryKind::buffers, channel_.device(), at::kFloat, round_numel_);
  }
  return boxes[rank].view(dtype).narrow(0, 0, numel);
}

}  // namespace tessera::zero
