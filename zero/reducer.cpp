#include "zero/reducer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "offload/host/heap.h"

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

std::vector<bool> on_any_rank(std::span<const GradientUsage> all,
                              std::vector<uint8_t> GradientUsage::*flags) {
  std::vector<bool> any((all.front().*flags).size());
  for (const GradientUsage& each : all) {
    for (size_t i = 0; i < any.size(); ++i) any[i] = any[i] || (each.*flags).at(i) != 0;
  }
  return any;
}

}  // namespace

/// The gradients of one unit that have arrived and not yet left.
struct Reducer::Bucket : Task {
  Bucket(Reducer& owner, Unit& of) : reducer(owner), unit(of) {}

  bool due() const override { return complete && !arrived.empty(); }
  void issue(bool /*wanted*/) override { reducer.issue(*this); }
  bool yields() const override { return true; }

  Reducer& reducer;
  Unit& unit;
  TaskId id = 0;
  std::map<int64_t, GradSlice> arrived;
  int64_t numel = 0;
  size_t arrivals = 0;  ///< In this backward.
  size_t expected = 0;  ///< As many as in the last backward that brought any.
  bool complete = false;
  int64_t latest_gradient = 0;  ///< Its number among all that the reducer has taken.

  bool filled = false;  ///< The unit's gradients belong to this window.
  /// They are those of all replicas, so a further all-reduce must take them from only one.
  bool all_reduced = false;
  bool holding = false;
  GradSlices held;
};

Reducer::Reducer(Shards& shards)
    : shards_(shards),
      order_(shards.ranks().order()),
      bucket_of_(shards.parameters().size()),
      used_(shards.parameters().size()) {
  for (Unit& unit : shards.units()) {
    Bucket& bucket = *buckets_.emplace_back(std::make_unique<Bucket>(*this, unit));
    bucket.id = order_.enrol(bucket);
    for (const Parameter* parameter : unit.parameters) {
      bucket_of_[parameter->index] = &bucket;
      if (parameter->tensor.requires_grad()) ++bucket.expected;
    }
  }
}

Reducer::~Reducer() {
  for (const auto& bucket : buckets_) order_.withdraw(bucket->id);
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
  bucket.latest_gradient = ++gradients_taken_;
  if (!parameter.range.empty()) {
    keep(bucket, {parameter.range, parameter.flatten(in_memory(gradient))});
  }
  if (++bucket.arrivals == bucket.expected && !bucket.arrived.empty()) {
    bucket.complete = true;
    if (pass_.sends) {
      order_.note(bucket.id);
      order_.advance();
    } else {
      issue(bucket);
    }
  }
  make_room(bucket);
  shards_.communicator().poll();
}

void Reducer::keep(Bucket& bucket, GradSlice slice) {
  const at::Device device = shards_.plan().device;
  const std::optional<c10::Stream> stream = offload::current_stream(device);
  if (bucket.arrived.empty()) waiting_.push_back(&bucket);
  at::Tensor& kept = bucket.arrived.try_emplace(slice.range.begin, GradSlice{slice.range, {}})
                         .first->second.values;
  if (kept.defined()) {
    const std::vector<offload::Event> others = sources_.events_of_others();
    for (const offload::Event& event : others) event.join(device);
    if (!others.empty()) offload::record_stream(kept, *stream);
    kept = kept.add(slice.values);
  } else {
    kept = std::move(slice.values);
    bucket.numel += kept.numel();
    waiting_numel_ += kept.numel();
    shards_.context().tracker().count(MemoryKind::buffers, offload::tier_of(device),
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
  if (!bucket.complete) order_.note(bucket.id);
  order_.demand(bucket.id);
  order_.advance();
}

void Reducer::end() {
  for (Bucket* bucket : waiting_) {
    if (!std::exchange(bucket->complete, true) && pass_.sends) order_.note(bucket->id);
  }
  while (!waiting_.empty()) flush(*waiting_.front());
  for (const auto& bucket : buckets_) {
    if (bucket->arrivals > 0) bucket->expected = bucket->arrivals;
  }
}

void Reducer::settle() {
  for (const auto& bucket : buckets_) {
    const auto bytes = static_cast<int64_t>(c10::elementSize(bucket->unit.plan().dtype));
    shards_.context().tracker().count(MemoryKind::buffers, offload::tier_of(shards_.plan().device),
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
  const auto free = [&tracker = shards_.context().tracker(), tier = offload::tier_of(plan.device),
                     bytes](const GradSlices* done) {
    delete done;
    tracker.count(MemoryKind::buffers, tier, -bytes);
  };
  const std::shared_ptr<GradSlices> slices(new GradSlices, free);
  for (auto& entry : std::exchange(bucket.arrived, {})) slices->push_back(std::move(entry.second));
  waiting_numel_ -= std::exchange(bucket.numel, 0);
  std::erase(waiting_, &bucket);
  bucket.complete = false;

  // Only the last of a unit's reductions crosses to the replicas.
  const bool last = pass_.last && !(plan.has_replicas() && order_.is_scheduled(bucket.id));
  if (!pass_.no_sync) {
    std::vector<double> factors;
    for (const int rank : plan.shard_groups.members()) factors.push_back(pass_.factors[rank]);
    return track(reduce_scatter(bucket, slices, dtype, std::move(factors), last), slices);
  }
  if (!slices->empty()) {
    const bool keep_own = keeps_sums(bucket);
    const bool keep_held = std::exchange(bucket.holding, true);
    track(shards_.communicator().accumulate(bucket.unit, slices,
                                            pass_.factors[shards_.ranks().rank()], keep_own,
                                            held_shards(bucket), keep_held),
          slices);
  }
  if (pass_.sends) send_held(bucket, last);
}

bool Reducer::keeps_sums(Bucket& bucket) {
  const bool is_a_copy = std::exchange(bucket.all_reduced, false) && bucket.unit.plan().is_replica;
  return std::exchange(bucket.filled, true) && !is_a_copy;
}

offload::Event Reducer::reduce_scatter(Bucket& bucket, std::shared_ptr<const GradSlices> slices,
                                       at::ScalarType dtype, std::vector<double> factors,
                                       bool last) {
  const Plan& plan = shards_.plan();
  Unit& unit = bucket.unit;
  offload::Event done = shards_.communicator().reduce_scatter(
      unit, std::move(slices), plan.communication.value_or(dtype), std::move(factors),
      {.keep = keeps_sums(bucket), .last = last, .window_weight = pass_.window_weight});
  bucket.all_reduced = last;
  if (!plan.shards_state() && shards_.ranks().size() > 1) {
    shards_.communicator().all_gather(unit, unit.gradients()[unit.whole()]);
  }
  return done;
}

GradSlices& Reducer::held_shards(Bucket& bucket) {
  const Plan& plan = shards_.plan();
  if (!bucket.held.empty()) return bucket.held;
  for (int rank = 0; rank < plan.shard_groups.size(); ++rank) {
    if (rank == plan.shard_groups.place()) continue;
    const Range shard = bucket.unit.shard(rank);
    bucket.held.push_back({shard, plan.shards_state()
                                      ? shards_.context().tracker().allocate(
                                            MemoryKind::gradients, plan.device,
                                            bucket.unit.plan().gradient_dtype, shard.size())
                                      : bucket.unit.gradients()[shard]});
  }
  return bucket.held;
}

void Reducer::send_held(Bucket& bucket, bool last) {
  const bool holding = std::exchange(bucket.holding, false);
  reduce_scatter(bucket, std::make_shared<const GradSlices>(holding ? bucket.held : GradSlices()),
                 bucket.unit.plan().gradient_dtype,
                 std::vector<double>(bucket.unit.plan().ranks, 1), last);
}

void Reducer::track(offload::Event done, std::shared_ptr<const GradSlices> slices) {
  const Plan& plan = shards_.plan();
  // An accelerator's allocator may hand freed memory straight back to the compute stream.
  in_flight_.push_back({std::move(done), plan.device.is_cpu() ? nullptr : std::move(slices)});
  const c10::OptionalStreamGuard at_home(home_);
  while (in_flight_.size() > (plan.overlap ? kUnitsInFlight : 0)) {
    in_flight_.front().done.join(plan.device);
    in_flight_.pop_front();
  }
}

bool Reducer::has_sums(size_t parameter) const { return bucket_of_[parameter]->filled; }

GradientUsage Reducer::usage() const {
  GradientUsage own{used_, {}, {}};
  own.held.reserve(buckets_.size());
  for (const auto& bucket : buckets_) {
    if (bucket->latest_gradient > 0) own.order.push_back(static_cast<int32_t>(own.held.size()));
    const bool lacks_replicas =
        shards_.plan().has_replicas() && bucket->filled && !bucket->all_reduced;
    own.held.push_back(bucket->holding || lacks_replicas ? 1 : 0);
  }
  std::ranges::sort(own.order, std::greater(),
                    [this](int32_t unit) { return buckets_[unit]->latest_gradient; });
  return own;
}

std::vector<bool> Reducer::used_by_any(std::span<const GradientUsage> all) {
  return on_any_rank(all, &GradientUsage::used);
}

std::vector<int32_t> Reducer::forward_order(std::span<const GradientUsage> all) {
  std::vector<bool> listed(all.front().held.size());
  std::vector<int32_t> order;
  const auto add = [&](int32_t unit) {
    if (!listed.at(unit)) order.push_back(unit);
    listed[unit] = true;
  };
  for (const GradientUsage& each : all) std::ranges::for_each(each.order, add);
  for (int32_t unit = 0; unit < std::ssize(listed); ++unit) add(unit);
  return order;
}

bool Reducer::send_rest(std::span<const GradientUsage> all) {
  const std::vector<bool> held = on_any_rank(all, &GradientUsage::held);
  if (std::ranges::count(held, true) == 0) return false;
  order_.run_collectives("the last reductions", [&] {
    for (size_t i = 0; i < buckets_.size(); ++i) {
      Bucket& bucket = *buckets_[i];
      if (!held[i]) continue;
      if (!shards_.plan().shards_gradients()) {
        send_held(bucket, pass_.last || shards_.plan().has_replicas());
        continue;
      }
      shards_.communicator().all_reduce(
          bucket.unit,
          {.keep = keeps_sums(bucket), .last = true, .window_weight = pass_.window_weight});
      bucket.all_reduced = true;
    }
  });
  return true;
}

std::vector<bool> Reducer::complete() {
  const std::vector<GradientUsage> all = order_.all_gather("the gradients so far", usage());
  send_rest(all);
  return used_by_any(all);
}

void Reducer::resume(const std::vector<bool>& used) {
  for (size_t index = 0; index < used.size(); ++index) {
    if (!used[index]) continue;
    used_[index] = 1;
    bucket_of_[index]->filled = bucket_of_[index]->all_reduced = true;
    bucket_of_[index]->unit.gradients();
  }
}

void Reducer::clear() {
  std::ranges::fill(used_, 0);
  for (const auto& bucket : buckets_)
    bucket->filled = bucket->all_reduced = bucket->holding = false;
}

}  // namespace tessera::zero
