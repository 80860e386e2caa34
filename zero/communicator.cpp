#include "zero/communicator.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace tessera::zero {
namespace {

/// Through shared memory, what one exchange brings should still be in the cache when it is summed.
constexpr int64_t kHostRoundNumel = 1 << 19;

at::Tensor cut(const GradSlice& slice, Range part) {
  return slice.values.narrow(0, part.begin - slice.range.begin, part.size());
}

/// The first slice that ends after `position`.
GradSlices::const_iterator slice_from(const GradSlices& slices, int64_t position) {
  return std::ranges::upper_bound(slices, position, {},
                                  [](const GradSlice& slice) { return slice.range.end; });
}

int64_t round_numel_of(const Plan& plan, int ranks, const CommStream& stream) {
  const int64_t share = (plan.unit_numel / ranks / kAlignment + 1) * kAlignment;
  // However small the units, a large tensor should not take thousands of exchanges.
  constexpr int64_t kLeast = 1 << 12;
  return std::max(kLeast, stream.stages() ? std::min(share, kHostRoundNumel) : share);
}

/// See Note [Relays].
bool has_relays(const Partition& machines) {
  return machines.part_count() > 1 && machines.part_count() < machines.ranks();
}

}  // namespace

/// The rounds of one `reduce_scatter`.
class Communicator::ReduceScatter {
 public:
  ReduceScatter(Communicator& owner, Unit& unit, std::shared_ptr<const GradSlices> slices,
                at::ScalarType wire, std::vector<double> factors, Contribution contribution)
      : owner_(owner),
        unit_(unit),
        slices_(std::move(slices)),
        wire_(wire),
        factors_(std::move(factors)),
        weight_(std::accumulate(factors_.begin(), factors_.end(), 0.0)),
        contribution_(contribution) {}

  bool operator()(Group& world) {
    if (!round_.empty()) add_up(world);
    Group& group = world.part(owner_.shard_groups_);
    round_ = {round_.end, std::min(round_.end + owner_.round_numel_, unit_.shard(0).end)};
    if (round_.empty()) return false;
    terms_.assign(owner_.size_, {});
    if (!owner_.packs_) {
      send_in_place(group);
    } else if (wire_ != full_precision() && owner_.keeps_16_bits_) {
      send_by_all_to_all(group);
    } else {
      sum_on_the_way(group);
    }
    return true;
  }

 private:
  /// What this rank has to add for one rank, once the round's collective has ended.
  struct Term {
    GradSlices received = {};  ///< None where it is this rank's own slices.
    double factor = 0;
  };

  at::ScalarType full_precision() const { return unit_.full_precision(); }
  int64_t widest_bytes() const { return owner_.context_.options().widest_element_bytes; }

  Range part_of(int rank) const {
    const int64_t begin = unit_.shard(rank).begin;
    return {begin + round_.begin, begin + round_.end};
  }

  void expect(int rank, const at::Tensor& values, double factor) {
    terms_[rank] = {{{part_of(owner_.rank_), values}}, factor};
  }

  void send_in_place(Group& group) {
    std::vector<at::Tensor> sends(owner_.size_);
    std::vector<at::Tensor> receives(owner_.size_);
    terms_[owner_.rank_].factor = factors_[owner_.rank_];
    for (int rank = 0; rank < owner_.size_; ++rank) {
      if (rank == owner_.rank_) continue;
      if (factors_[owner_.rank_] != 0) sends[rank] = outgoing(rank);
      if (factors_[rank] == 0) continue;
      receives[rank] = box(owner_.inboxes_[rank]);
      expect(rank, receives[rank], factors_[rank]);
    }
    group.send_receive(sends, receives);
  }

  at::Tensor box(at::Tensor& buffer) {
    return owner_.scratch(buffer, owner_.round_numel_ * widest_bytes(), wire_, round_.size());
  }

  at::Tensor outgoing(int rank) {
    const Range part = part_of(rank);
    const auto first = slice_from(*slices_, part.begin);
    if (first != slices_->end() && (first->range & part) == part &&
        first->values.scalar_type() == wire_) {
      return cut(*first, part);
    }
    at::Tensor copy = box(owner_.outboxes_[rank]);
    owner_.add({part, copy}, /*keep=*/false, {{slices_.get(), 1}});
    return copy;
  }

  void send_by_all_to_all(Group& group) {
    const at::Tensor buffer = packed(wire_, 2 * int64_t{owner_.size_});
    const at::Tensor input = buffer.narrow(0, 0, owner_.size_);
    const at::Tensor output = buffer.narrow(0, owner_.size_, owner_.size_);
    pack_into(input, 1);
    group.all_to_all(input, output);
    for (int rank = 0; rank < owner_.size_; ++rank) expect(rank, output[rank], factors_[rank]);
  }

  void sum_on_the_way(Group& group) {
    const at::Tensor buffer = packed(full_precision(), owner_.size_);
    pack_into(buffer, factors_[owner_.rank_]);
    group.reduce_scatter(buffer);
    expect(owner_.rank_, buffer[owner_.rank_], weight_ != 0 ? 1 : 0);
  }

  at::Tensor packed(at::ScalarType dtype, int64_t rows) {
    return owner_
        .scratch(owner_.packed_, owner_.size_ * owner_.round_numel_ * widest_bytes(), dtype,
                 rows * round_.size())
        .view({rows, round_.size()});
  }

  void pack_into(const at::Tensor& rows, double factor) {
    std::vector<offload::TensorSum> sums;
    for (int rank = 0; rank < owner_.size_; ++rank) {
      plan_sums(sums, {part_of(rank), rows[rank]}, /*keep=*/false, {{slices_.get(), factor}});
    }
    owner_.sum_up(sums);
  }

  void add_up(Group& world) {
    std::vector<Addend> addends;
    for (const Term& term : terms_) {
      if (term.factor == 0) continue;
      addends.push_back({term.received.empty() ? slices_.get() : &term.received, term.factor});
    }
    const Range own = part_of(owner_.rank_);
    if (owner_.replicas_.size() > 1 && contribution_.last) {
      return owner_.deposit_for_all(world, unit_, own, contribution_, std::move(addends));
    }
    owner_.deposit(unit_, own, contribution_, std::move(addends), weight_);
  }

  Communicator& owner_;
  Unit& unit_;
  std::shared_ptr<const GradSlices> slices_;
  at::ScalarType wire_;
  std::vector<double> factors_;
  double weight_;
  Contribution contribution_;
  Range round_;              ///< Within each shard.
  std::vector<Term> terms_;  ///< By rank.
};

Communicator::Communicator(Ranks& ranks, const Plan& plan, offload::OffloadContext& context)
    : shard_groups_(plan.shard_groups),
      replicas_(shard_groups_.across()),
      secondary_groups_(plan.secondary_groups),
      rank_(shard_groups_.place()),
      size_(shard_groups_.size()),
      stream_(ranks.stream(plan.device)),
      context_(context),
      round_numel_(round_numel_of(plan, size_, stream_)),
      outboxes_(size_),
      inboxes_(size_) {
  const Partition machines = ranks.transport().machines().within(shard_groups_);
  packs_ = size_ > 1 && (stream_.has_library() || !plan.device.is_cpu() || has_relays(machines));
  keeps_16_bits_ = machines.part_count() == 1 || (plan.communication && !has_relays(machines));
  stream_.connect(shard_groups_);
  stream_.connect(replicas_);
  if (secondary_groups_) stream_.connect(*secondary_groups_);
}

Rounds Communicator::all_gather_of(const Unit& unit, const at::Tensor& whole) const {
  return [this, &unit, whole](Group& world) {
    world.part(shard_groups_).all_gather(cut({unit.whole(), whole}, unit.whole()));
    return false;
  };
}

offload::Event Communicator::reduce_scatter(Unit& unit, std::shared_ptr<const GradSlices> slices,
                                            at::ScalarType wire, std::vector<double> factors,
                                            Contribution contribution) {
  return run("reduce", unit, &prepare_gradients(unit),
             ReduceScatter(*this, unit, std::move(slices), wire, std::move(factors), contribution),
             {}, /*block=*/replicas_.size() > 1 && contribution.last);
}

offload::Event Communicator::all_reduce(Unit& unit, Contribution contribution) {
  const auto work = [this, &unit, contribution](Group& world) {
    for (const Range& part : unit.owned().chunks(round_numel_))
      deposit_for_all(world, unit, part, contribution, {});
    return false;
  };
  return run("all-reduce", unit, &prepare_gradients(unit), work, {}, /*block=*/true);
}

// On the device they are made here, in the order of the stream that updates from them.
const offload::Placement& Communicator::prepare_gradients(Unit& unit) const {
  const offload::Placement& placement = unit.placement().gradients;
  if (placement == offload::Placement{stream_.device()}) unit.gradients();
  return placement;
}

offload::Event Communicator::accumulate(Unit& unit, std::shared_ptr<const GradSlices> slices,
                                        double factor, bool keep_own, GradSlices held,
                                        bool keep_held) {
  auto work = [=, this, &unit, slices = std::move(slices),
               held = std::move(held)](Group& /*group*/) {
    const std::vector<Addend> addends{{slices.get(), factor}};
    for (const GradSlice& out : held) add(out, keep_held, addends);
    for (const Range& part : unit.shard(rank_).chunks(round_numel_)) {
      deposit(unit, part, {.keep = keep_own}, addends, factor);
    }
    return false;
  };
  return run("accumulate", unit, &prepare_gradients(unit), std::move(work));
}

offload::Event Communicator::all_gather(const Unit& unit, const at::Tensor& whole,
                                        std::vector<offload::Event> after) {
  return run("all-gather", unit, nullptr, all_gather_of(unit, whole), std::move(after));
}

offload::Event Communicator::all_gather_when_updated(Unit& unit) {
  return stream_.run_in_background(
      traced("all-gather", unit, all_gather_of(unit, unit.weights()[unit.whole()])),
      {*unit.pending_update});
}

offload::Event Communicator::gather_weights(Unit& unit, const at::Tensor& whole) {
  unit.secondary_is_current = unit.has_secondary_shard();
  const auto work = [this, &unit, whole, has_gathered = false](Group& world) mutable {
    if (std::exchange(has_gathered, true)) {
      keep_secondary(unit, whole);
      return false;
    }
    unit.weights().read(unit.owned(), cut({unit.whole(), whole}, unit.owned()));
    all_gather_of(unit, whole)(world);
    return unit.has_secondary_shard();
  };
  if (!unit.pending_update) return run("gather", unit, &unit.placement().weights, work);
  offload::Event done = run("gather", unit, nullptr, work, {*unit.pending_update});
  // Otherwise the speed of this rank's CPU would decide its place among the model's own
  // collectives. See Note [Collectives in the background].
  if (stream_.launches_kernels()) done.wait_until_issued();
  return done;
}

offload::Event Communicator::gather_secondary(Unit& unit, const at::Tensor& whole) {
  return run("gather nearby", unit, nullptr, [this, &unit, whole](Group& world) {
    const Range own = unit.plan().secondary_shard;
    unit.secondary_shard().read(own, cut({unit.whole(), whole}, own));
    world.part(*secondary_groups_).all_gather(cut({unit.whole(), whole}, unit.whole()));
    return false;
  });
}

void Communicator::keep_secondary(Unit& unit, const at::Tensor& whole) const {
  if (!unit.has_secondary_shard()) return;
  const Range own = unit.plan().secondary_shard;
  const at::Tensor values = cut({unit.whole(), whole}, own);
  if (unit.secondary_shard().rests_on(stream_.device()))
    return unit.secondary_shard().write(own, values);
  unit.secondary_shard().download(own, values).join(stream_.device());
}

offload::Event Communicator::keep_weights(Unit& unit, const at::Tensor& whole) {
  return run("write back", unit, &unit.placement().weights, [this, &unit, whole](Group& /*group*/) {
    unit.weights().write(unit.owned(), cut({unit.whole(), whole}, unit.owned()));
    keep_secondary(unit, whole);
    return false;
  });
}

offload::Event Communicator::run(const char* verb, const Unit& unit,
                                 const offload::Placement* touched, Rounds rounds,
                                 std::vector<offload::Event> after, bool block) {
  const offload::OffloadOptions& options = context_.options();
  std::ranges::move(std::exchange(followed_, {}).events_of_others(), std::back_inserter(after));
  const bool waits =
      block || !after.empty() || (touched != nullptr && touched->tier() != MemoryTier::host);
  // A trace has one span for the whole.
  if (stream_.stages() && !waits && !options.spans && !options.synchronous) {
    return stream_.run_staged(std::move(rounds));
  }
  offload::Event done = stream_.run(traced(verb, unit, std::move(rounds)), std::move(after));
  if (options.synchronous) done.wait();
  return done;
}

std::function<void(Group&)> Communicator::traced(const char* verb, const Unit& unit,
                                                 Rounds rounds) const {
  return [verb, &unit, &options = context_.options(), rounds = std::move(rounds)](Group& group) {
    timed(options.spans, offload::Lane::collectives, verb, unit.name(), unit.bytes(), [&] {
      for (bool more = true; more;) more = rounds(group);
      if (options.synchronous) offload::Event::now(options.device).wait();
    });
  };
}

void Communicator::catch_up() {
  std::vector<offload::Event> after = followed_.events_of_others();
  if (after.empty()) return;
  followed_.clear();
  stream_.run([](Group& /*group*/) {}, std::move(after));
}

void Communicator::plan_sums(std::vector<offload::TensorSum>& sums, const GradSlice& out, bool keep,
                             const std::vector<Addend>& addends) {
  // One sum for each stretch in which no slice begins or ends.
  for (Range part{out.range.begin, out.range.end}; !part.empty();
       part = {part.end, out.range.end}) {
    std::vector<std::pair<const GradSlice*, double>> present;
    for (const Addend& addend : addends) {
      const auto slice = slice_from(*addend.slices, part.begin);
      if (slice == addend.slices->end()) continue;
      const bool begun = slice->range.begin <= part.begin;
      part.end = std::min(part.end, begun ? slice->range.end : slice->range.begin);
      if (begun) present.emplace_back(&*slice, addend.factor);
    }
    if (keep && present.empty()) continue;
    offload::TensorSum& sum = sums.emplace_back(offload::TensorSum{.out = cut(out, part)});
    if (keep) sum.terms.push_back({sum.out});
    for (const auto& [slice, factor] : present) sum.terms.push_back({cut(*slice, part), factor});
  }
}

void Communicator::sum_up(std::span<const offload::TensorSum> sums) const {
  // Staged work shares the caller's team of threads, which restarts whenever its size changes.
  offload::weighted_sum(sums,
                        stream_.stages() ? at::get_num_threads() : context_.options().threads);
}

void Communicator::add(const GradSlice& out, bool keep, const std::vector<Addend>& addends) const {
  std::vector<offload::TensorSum> sums;
  plan_sums(sums, out, keep, addends);
  sum_up(sums);
}

void Communicator::deposit(Unit& unit, Range part, Contribution contribution,
                           std::vector<Addend> addends, double weight) {
  const at::Device device = stream_.device();
  if (unit.placement().gradients == offload::Placement{device}) {
    return add({part, unit.gradients()[part]}, contribution.keep, addends);
  }
  // What leaves the device is a mean, which the model's dtype can hold, and is scaled on arrival.
  for (Addend& addend : addends) addend.factor /= weight;
  if (!device.is_cpu()) std::ranges::rotate(outgoing_, outgoing_.begin() + 1);
  auto& [buffer, gone] = outgoing_[0];
  gone.join(device);
  const at::ScalarType dtype = unit.plan().dtype;
  const at::Tensor mean = scratch(
      buffer, round_numel_ * static_cast<int64_t>(c10::elementSize(dtype)), dtype, part.size());
  add({part, mean}, /*keep=*/false, addends);
  gone = unit.gradient_shard().receive(part, mean, weight, contribution, unit.parameters);
}

// Sums that rest elsewhere come back to the device for it, and leave again as the only
// contribution.
void Communicator::deposit_for_all(Group& world, Unit& unit, Range part, Contribution contribution,
                                   std::vector<Addend> addends) {
  const int64_t bytes = round_numel_ * context_.options().widest_element_bytes;
  const bool is_in_place = unit.placement().gradients == offload::Placement{stream_.device()} &&
                           unit.plan().gradient_dtype == unit.full_precision();
  if (is_in_place) {
    const at::Tensor sums = unit.gradients()[part];
    add({part, sums}, contribution.keep, addends);
    return world.part(replicas_).all_reduce(sums, ReduceOp::sum);
  }
  const GradSlices sums{{part, scratch(replica_sums_, bytes, unit.full_precision(), part.size())}};
  GradSlices earlier;
  if (contribution.keep) {
    const GradientShard::Source source = unit.gradient_shard().source();
    if (part.begin == unit.owned().begin) earlier_weight_ = source.weight;
    earlier.push_back({part, read_copy(source.values, part, stream_.device())});
    addends.push_back({&earlier, earlier_weight_});
  }
  add(sums[0], /*keep=*/false, addends);
  world.part(replicas_).all_reduce(sums[0].values, ReduceOp::sum);
  deposit(unit, part, {.last = true}, {{&sums, 1}}, contribution.window_weight);
}

int64_t Communicator::unmade_outgoing_bytes(int64_t element_bytes) const {
  const auto is_unmade = [](const Outgoing& each) { return !each.buffer.defined(); };
  const bool lacks_sums = replicas_.size() > 1 && !replica_sums_.defined();
  return round_numel_ * (std::ranges::count_if(outgoing_, is_unmade) * element_bytes +
                         (lacks_sums ? 2 * context_.options().widest_element_bytes : 0));
}

at::Tensor Communicator::scratch(at::Tensor& buffer, int64_t bytes, at::ScalarType dtype,
                                 int64_t numel) {
  if (!buffer.defined() || buffer.numel() < bytes) {
    buffer = context_.tracker().allocate(MemoryKind::buffers, stream_.device(), at::kByte, bytes);
  }
  return buffer.view(dtype).narrow(0, 0, numel);
}

}  // namespace tessera::zero
