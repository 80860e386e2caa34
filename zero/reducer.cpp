#include "zero/reducer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "offload/host/heap.h"
#include "zero/comm/message.h"

namespace tessera::zero {
namespace {

/// Gradients may wait for their turn, and be on their way, for this many units each.
constexpr int64_t kUnitsWaiting = 2;
constexpr size_t kUnitsInFlight = 2;

/// Kernels read plain memory, but autograd may leave zeros unallocated, and a sign as a flag.
at::Tensor in_memory(const at::Tensor& gradient) {
  if (gradient.is_sparse()) return gradient.to_dense();
  return gradient._is_zerotensor() ? gradient.new_zeros(gradient.sizes()) : gradient.resolve_neg();
}

}  // namespace

/// The gradients of one unit that have arrived and not yet left.
struct Reducer::Bucket : Task {
  Bucket(Reducer& owner, Unit& of) : reducer(owner), unit(of) {}

  bool due() const override { return complete && !arrived.empty(); }
  void issue(bool /*wanted*/) override { reducer.issue(*this); }
  Precedence precedence() const override { return Precedence::yields; }

  Reducer& reducer;
  Unit& unit;
  TaskId id = 0;
  std::map<int64_t, Piece> arrived;
  int64_t numel = 0;
  size_t arrivals = 0;  ///< In this backward.
  size_t expected = 0;  ///< As many as in the last backward that brought any.
  bool complete = false;

  bool filled = false;  ///< The unit's gradients belong to this window.
  bool holding = false;
  Pieces held;
};

Reducer::Reducer(Shards& shards)
    : shards_(shards),
      sequencer_(shards.ranks().sequencer()),
      bucket_of_(shards.parameters().size()),
      used_(shards.parameters().size()) {
  for (Unit& unit : shards.units()) {
    Bucket& bucket = *buckets_.emplace_back(std::make_unique<Bucket>(*this, unit));
    bucket.id = sequencer_.enrol(bucket);
    for (const Parameter* parameter : unit.parameters) {
      bucket_of_[parameter->index] = &bucket;
      if (parameter->tensor.requires_grad()) ++bucket.expected;
    }
  }
}

Reducer::~Reducer() {
  for (const auto& bucket : buckets_) sequencer_.withdraw(bucket->id);
}

void Reducer::begin(BackwardPass pass) {
  pass_ = std::move(pass);
  home_ = offload::current_stream(shards_.plan().device);
  sources_.clear();
}

void Reducer::take(const Parameter& parameter, const at::Tensor& gradient) {
  if (pass_.factors[shards_.ranks().rank()] == 0) return;
  Bucket& bucket = *bucket_of_[parameter.index];
  used_[parameter.index] = 1;
  if (!parameter.range.empty()) {
    keep(bucket, {parameter.range, parameter.flatten(in_memory(gradient))});
  }
  if (++bucket.arrivals == bucket.expected && !bucket.arrived.empty()) {
    bucket.complete = true;
    if (pass_.sends) {
      sequencer_.note(bucket.id);
      sequencer_.advance();
    } else {
      issue(bucket);
    }
  }
  make_room(bucket);
  shards_.communicator().poll();
}

void Reducer::keep(Bucket& bucket, Piece piece) {
  const at::Device device = shards_.plan().device;
  const std::optional<c10::Stream> stream = offload::current_stream(device);
  if (bucket.arrived.empty()) waiting_.push_back(&bucket);
  at::Tensor& kept =
      bucket.arrived.try_emplace(piece.range.begin, Piece{piece.range, {}}).first->second.values;
  if (kept.defined()) {
    const std::vector<offload::Fence> others = sources_.fences_of_others();
    for (const offload::Fence& fence : others) fence.join(device);
    if (!others.empty()) offload::record_stream(kept, *stream);
    kept = kept.add(piece.values);
  } else {
    kept = std::move(piece.values);
    bucket.numel += kept.numel();
    waiting_numel_ += kept.numel();
    shards_.store().ledger().count(MemoryKind::buffers, offload::tier_of(device),
                                   static_cast<int64_t>(kept.nbytes()));
  }
  // See Note [The model's streams].
  sources_.add_current(device);
  shards_.communicator().follow_current_stream();
  if (stream != home_) offload::record_stream(kept, *home_);
}

void Reducer::make_room(const Bucket& current) {
  while (waiting_numel_ > kUnitsWaiting * shards_.plan().unit_numel) {
    auto next = std::ranges::find(waiting_, true, &Bucket::complete);
    if (next == waiting_.end()) {
      next = std::ranges::max_element(waiting_, {}, [&](const Bucket* bucket) {
        return bucket == &current ? 0 : bucket->numel;
      });
      if (*next == &current) return;
    }
    flush(**next);
  }
}

void Reducer::flush(Bucket& bucket) {
  if (!pass_.sends) return issue(bucket);
  if (!bucket.complete) sequencer_.note(bucket.id);
  sequencer_.demand(bucket.id);
  sequencer_.advance();
}

void Reducer::end() {
  for (Bucket* bucket : waiting_) {
    if (!std::exchange(bucket->complete, true) && pass_.sends) sequencer_.note(bucket->id);
  }
  while (!waiting_.empty()) flush(*waiting_.front());
  for (const auto& bucket : buckets_) {
    if (bucket->arrivals > 0) bucket->expected = bucket->arrivals;
  }
}

void Reducer::settle() {
  for (const auto& bucket : buckets_) {
    const auto bytes = static_cast<int64_t>(c10::elementSize(bucket->unit.plan().dtype));
    shards_.store().ledger().count(MemoryKind::buffers, offload::tier_of(shards_.plan().device),
                                   -std::exchange(bucket->numel, 0) * bytes);
    bucket->arrived.clear();
    bucket->arrivals = 0;
    bucket->complete = false;
  }
  waiting_.clear();
  waiting_numel_ = 0;
  in_flight_.clear();
}

void Reducer::issue(Bucket& bucket) {
  const Plan& plan = shards_.plan();
  const at::ScalarType dtype = bucket.unit.plan().dtype;
  const int64_t bytes = bucket.numel * static_cast<int64_t>(c10::elementSize(dtype));
  if (plan.device.is_cpu()) offload::trim_heap_after(bytes);
  const auto free = [&ledger = shards_.store().ledger(), tier = offload::tier_of(plan.device),
                     bytes](const Pieces* done) {
    delete done;
    ledger.count(MemoryKind::buffers, tier, -bytes);
  };
  const std::shared_ptr<Pieces> pieces(new Pieces, free);
  for (auto& entry : std::exchange(bucket.arrived, {})) pieces->push_back(std::move(entry.second));
  waiting_numel_ -= std::exchange(bucket.numel, 0);
  std::erase(waiting_, &bucket);
  bucket.complete = false;

  Communicator& communicator = shards_.communicator();
  if (!pass_.holds) {
    const bool adds = std::exchange(bucket.filled, true);
    return track(communicator.reduce(bucket.unit, pieces, plan.communication.value_or(dtype),
                                     pass_.factors, /*keep=*/adds),
                 pieces);
  }
  if (!pieces->empty()) {
    const bool keep_own = std::exchange(bucket.filled, true);
    const bool keep_held = std::exchange(bucket.holding, true);
    track(communicator.hold(bucket.unit, pieces, pass_.factors[shards_.ranks().rank()], keep_own,
                            held_shards(bucket), keep_held),
          pieces);
  }
  if (pass_.sends) send_held(bucket);
}

Pieces& Reducer::held_shards(Bucket& bucket) {
  const Plan& plan = shards_.plan();
  const Ranks& ranks = shards_.ranks();
  if (!bucket.held.empty()) return bucket.held;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank == ranks.rank()) continue;
    const Range shard = bucket.unit.shard(rank);
    bucket.held.push_back({shard, plan.shards_state() ? shards_.store().ledger().allocate(
                                                            MemoryKind::gradients, plan.device,
                                                            plan.accumulation, shard.size())
                                                      : bucket.unit.gradients()[shard]});
  }
  return bucket.held;
}

void Reducer::send_held(Bucket& bucket) {
  const Plan& plan = shards_.plan();
  const bool holding = std::exchange(bucket.holding, false);
  const auto pieces = std::make_shared<const Pieces>(holding ? bucket.held : Pieces());
  shards_.communicator().reduce(bucket.unit, pieces, plan.communication.value_or(plan.accumulation),
                                std::vector<float>(shards_.ranks().size(), 1),
                                /*keep=*/std::exchange(bucket.filled, true));
}

void Reducer::track(offload::Fence done, std::shared_ptr<const Pieces> pieces) {
  const Plan& plan = shards_.plan();
  // An accelerator's allocator may hand freed memory straight back to the compute stream.
  in_flight_.push_back({std::move(done), plan.device.is_cpu() ? nullptr : std::move(pieces)});
  const c10::OptionalStreamGuard at_home(home_);
  while (in_flight_.size() > (plan.overlap ? kUnitsInFlight : 0)) {
    in_flight_.front().done.join(plan.device);
    in_flight_.pop_front();
  }
}

std::string Reducer::ballot() const {
  std::vector<uint8_t> holding;
  holding.reserve(buckets_.size());
  for (const auto& bucket : buckets_) holding.push_back(bucket->holding ? 1 : 0);
  return pack(used_, holding);
}

std::vector<bool> Reducer::complete(const Ballots& ballots) {
  std::vector<bool> used(used_.size());
  std::vector<bool> held(buckets_.size());
  for (const std::string& each : ballots) {
    std::vector<uint8_t> their_used;
    std::vector<uint8_t> their_held;
    unpack(each, their_used, their_held);
    for (size_t i = 0; i < used.size(); ++i) used[i] = used[i] || their_used.at(i) != 0;
    for (size_t i = 0; i < held.size(); ++i) held[i] = held[i] || their_held.at(i) != 0;
  }
  const bool replicates = !shards_.plan().shards_state() && shards_.ranks().size() > 1;
  if (!replicates && std::ranges::count(held, true) == 0) return used;
  sequencer_.lockstep("the last reductions", [&] {
    for (size_t i = 0; i < buckets_.size(); ++i) {
      Unit& unit = buckets_[i]->unit;
      if (held[i]) send_held(*buckets_[i]);
      if (replicates && buckets_[i]->filled) {
        shards_.communicator().all_gather(unit, unit.gradients()[unit.whole()]);
      }
    }
  });
  return used;
}

void Reducer::resume(const std::vector<bool>& used) {
  for (size_t index = 0; index < used.size(); ++index) {
    if (!used[index]) continue;
    used_[index] = 1;
    bucket_of_[index]->filled = true;
    bucket_of_[index]->unit.gradients();
  }
}

void Reducer::clear() {
  std::ranges::fill(used_, 0);
  for (const auto& bucket : buckets_) bucket->filled = bucket->holding = false;
}

}  // namespace tessera::zero
