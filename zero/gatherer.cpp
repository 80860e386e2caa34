#include "zero/gatherer.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <shared_mutex>
#include <unordered_map>
#include <utility>

#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

constexpr int64_t kForwardsBetweenAudits = 100;

Parameter& owner_of(const c10::StorageImpl* storage, const Unit& unit) {
  return **std::ranges::find_if(unit.parameters, [&](const Parameter* each) {
    return std::ranges::count(each->storages(), storage) > 0;
  });
}

}  // namespace

struct Gatherer::Slot : Task {
  Slot(Gatherer& owner, Unit& of) : gatherer(owner), unit(of) {}

  int64_t numel() const { return unit.whole().size(); }
  bool yields() const override { return false; }
  // No further than it is sure to be due, or a reduction behind it would waste it.
  int lead() const override {
    const int64_t budget = gatherer.shards_.plan().large_prefetch_numel;
    if (budget >= kUnitsAhead * gatherer.largest_numel_) return kUnitsAhead;
    return numel() <= budget ? 1 : 0;
  }
  bool due() const override {
    const Plan& plan = gatherer.shards_.plan();
    const bool few = std::ssize(gatherer.prefetched_) < kUnitsAhead;
    return !memory.defined() && gatherer.prefetched_numel_ + numel() <=
                                    (few ? plan.large_prefetch_numel : plan.prefetch_numel);
  }
  void issue(bool wanted) override { gatherer.issue(*this, wanted); }

  Gatherer& gatherer;
  Unit& unit;
  TaskId id = 0;
  int64_t capacity = 0;  ///< Of the memory that it takes from the pool.
  at::Tensor memory;
  offload::Event arrival;
  offload::StreamSet readers;                       ///< Those that follow `arrival`.
  std::optional<uint32_t> audited;                  ///< The checksum that `memory` should have.
  std::optional<std::list<Slot*>::iterator> place;  ///< In `used_`.
  bool shown = false;                               ///< The parameters point at `memory`.
  bool edited = false;
  bool uses_secondary = false;
  int pins = 0;
};

/// Of the whole process, so that one engine's backward finds another's weights.
struct Gatherer::Registry {
  std::shared_mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Slot*> slots;
  std::vector<Gatherer*> gatherers;
  std::map<const Ranks*, int> passes;  ///< Under way.
};

Gatherer::Registry& Gatherer::registry() {
  static auto* const instance = new Registry;  // An engine may be a global.
  return *instance;
}

Gatherer::Gatherer(Shards& shards, WeightSink sink)
    : shards_(shards), order_(shards.ranks().order()), sink_(std::move(sink)) {
  // Units within a factor of two share one size of memory.
  const auto size_class = [](const Unit& unit) { return std::bit_width<uint64_t>(unit.bytes()); };
  std::map<uint64_t, int64_t> largest;
  for (const Unit& unit : shards.units()) {
    int64_t& bytes = largest[size_class(unit)];
    if (unit.plan().shards_weights) bytes = std::max(bytes, unit.bytes());
  }
  const std::unique_lock lock(registry().mutex);
  for (Unit& unit : shards.units()) {
    if (!unit.plan().shards_weights) continue;
    Slot& slot = *(slots_[&unit] = std::make_unique<Slot>(*this, unit));
    slot.id = order_.enrol(slot);
    largest_numel_ = std::max(largest_numel_, slot.numel());
    slot.capacity =
        largest[size_class(unit)] / static_cast<int64_t>(c10::elementSize(unit.plan().dtype));
    for (const Parameter* each : unit.parameters) registry().slots[&each->storage()] = &slot;
  }
  if (slots_.empty()) return;
  registry().gatherers.push_back(this);
  set_default_handler(&on_operator);
}

Gatherer::~Gatherer() {
  const std::unique_lock lock(registry().mutex);
  std::erase(registry().gatherers, this);
  const auto groups = std::make_shared<const Partition>(shards_.plan().shard_groups);
  for (const auto& [unit, slot] : slots_) {
    order_.withdraw(slot->id, [&stream = shards_.ranks().stream(shards_.plan().device),
                               bytes = unit->bytes(), groups] {
      stream.run([&stream, bytes, groups](Group& world) {
        world.part(*groups).all_gather(
            at::zeros({bytes}, at::dtype(at::kByte).device(stream.device())));
      });
    });
    for (const Parameter* parameter : unit->parameters) {
      for (const c10::StorageImpl* each : parameter->storages()) registry().slots.erase(each);
    }
  }
}

void Gatherer::run(Ranks& ranks, Pass pass, const std::function<void()>& work) {
  std::unique_lock lock(registry().mutex);
  std::vector<Gatherer*> gatherers = registry().gatherers;
  std::erase_if(gatherers, [&](Gatherer* each) { return &each->shards_.ranks() != &ranks; });
  const bool outermost = registry().passes[&ranks]++ == 0;
  lock.unlock();
  const auto leave = c10::make_scope_exit([&] {
    if (outermost) {
      for (Gatherer* each : gatherers) each->end(pass);
    }
    lock.lock();
    if (--registry().passes[&ranks] == 0) registry().passes.erase(&ranks);
  });
  if (gatherers.empty()) return work();
  if (outermost) {
    for (Gatherer* each : gatherers) each->begin(pass);
    ranks.order().advance();
  }
  const InterceptOperators intercept;
  work();
  if (!outermost) return;
  for (Gatherer* each : gatherers) {
    for (Slot* slot : each->used_) each->audit(*slot);
    each->shards_.communicator().catch_up();
  }
}

bool Gatherer::is_alone() const {
  const std::shared_lock lock(registry().mutex);
  return std::ranges::none_of(registry().gatherers, [this](const Gatherer* each) {
    return each != this && &each->shards_.ranks() == &shards_.ranks();
  });
}

std::vector<uint8_t> Gatherer::current_secondaries() const {
  std::vector<uint8_t> current;
  for (const Unit& unit : shards_.units()) {
    if (unit.has_secondary_shard()) current.push_back(unit.secondary_is_current ? 1 : 0);
  }
  return current;
}

void Gatherer::use_secondaries(std::span<const std::vector<uint8_t>> all) {
  size_t index = 0;
  for (const Unit& unit : shards_.units()) {
    if (!unit.has_secondary_shard()) continue;
    const auto is_current = [at = index++](const auto& each) { return each.at(at) != 0; };
    slots_.at(&unit)->uses_secondary = !all.empty() && std::ranges::all_of(all, is_current);
  }
}

void Gatherer::begin(Pass pass) {
  if (pass != Pass::forward) return;
  release_down_to(0);
  audits_ = forwards_.at(c10::GradMode::is_enabled() ? 1 : 0)++ % kForwardsBetweenAudits == 0;
}

void Gatherer::on_operator(const OperatorCall& call) {
  struct Need {
    Slot* slot;
    Parameter* written;
    uint32_t before = 0;
  };
  c10::SmallVector<Need, 4> needed;
  {
    const std::shared_lock lock(registry().mutex);
    const bool in_pass = !registry().passes.empty();  // Otherwise it is here only to be watched.
    call.for_each_tensor([&](const at::Tensor& tensor, bool written) {
      if (!in_pass || !tensor.has_storage()) return;
      const auto found = registry().slots.find(tensor.storage().unsafeGetStorageImpl());
      if (found == registry().slots.end()) return;
      const auto [storage, slot] = *found;
      if (!registry().passes.contains(&slot->gatherer.shards_.ranks())) {
        throw UsageError("the weights of " + slot->unit.name() +
                         " belong to an engine of another World; give both engines the same one");
      }
      needed.push_back({slot, written ? &owner_of(storage, slot->unit) : nullptr});
    });
  }
  for (const Need& each : needed) ++each.slot->pins;
  const auto unpin_all = c10::make_scope_exit([&] {
    for (const Need& each : needed) --each.slot->pins;
  });
  for (Need& each : needed) {
    Gatherer& gatherer = each.slot->gatherer;
    gatherer.touch(*each.slot);
    if (each.written != nullptr && gatherer.shards_.ranks().size() > 1) {
      each.before = gatherer.checksum_of(*each.slot, each.written->range);
    }
  }
  call.proceed();
  // Only now, since the operator may itself have issued collectives.
  for (const Need& each : needed) {
    Gatherer& gatherer = each.slot->gatherer;
    gatherer.shards_.communicator().follow_current_stream();
    if (each.written != nullptr) gatherer.write(*each.slot, *each.written, each.before);
  }
}

void Gatherer::touch(Slot& slot) {
  if (slot.place) used_.splice(used_.end(), used_, *slot.place);
  if (slot.shown) {
    const at::Device device = shards_.plan().device;
    if (slot.readers.add_current(device)) slot.arrival.join(device);
    return;
  }
  const PauseInterception pause;
  if (!slot.place) {
    order_.note(slot.id);
    release_down_to(shards_.plan().keep_numel - slot.numel());
    if (!slot.memory.defined()) order_.demand(slot.id);
    // What was fetched for an earlier place in the schedule was for a branch not taken.
    while (prefetched_.front() != &slot) release(*prefetched_.front());
    use(slot);
    order_.advance();
  }
  show(slot);
  if (audits_) slot.audited = checksum_of(slot, slot.unit.whole());
}

void Gatherer::write(Slot& slot, Parameter& parameter, uint32_t before) {
  slot.edited = true;
  if (slot.audited) slot.audited = checksum_of(slot, slot.unit.whole());
  if (shards_.ranks().size() > 1) parameter.writes += checksum_of(slot, parameter.range) - before;
}

void Gatherer::audit(Slot& slot) const {
  const std::optional<uint32_t> expected = std::exchange(slot.audited, {});
  if (!expected || checksum_of(slot, slot.unit.whole()) == *expected) return;
  throw UsageError("a weight of " + slot.unit.name() + " was written through its pointer, and at " +
                   "ZeRO stage 3 such a write is lost; write through an operator, or inside " +
                   "Engine::with_gathered");
}

uint32_t Gatherer::checksum_of(const Slot& slot, Range part) const {
  const PauseInterception pause;
  return shards_.checksum(slot.memory.narrow(0, part.begin, part.size()));
}

void Gatherer::issue(Slot& slot, bool wanted) {
  Communicator& communicator = shards_.communicator();
  if (std::exchange(slot.edited, false)) communicator.keep_weights(slot.unit, slot.memory);
  const at::Tensor memory = take_memory(slot.unit);
  const offload::Event arrival = slot.uses_secondary
                                     ? communicator.gather_secondary(slot.unit, memory)
                                     : communicator.gather_weights(slot.unit, memory);
  if (!wanted || slot.memory.defined()) return give_back(memory);
  slot.memory = memory;
  slot.arrival = arrival;
  prefetched_.push_back(&slot);
  prefetched_numel_ += slot.numel();
  report(WeightEvent::Action::gather, slot.unit);
}

void Gatherer::use(Slot& slot) {
  std::erase(prefetched_, &slot);
  prefetched_numel_ -= slot.numel();
  slot.place = used_.insert(used_.end(), &slot);
  used_numel_ += slot.numel();
}

void Gatherer::show(Slot& slot) {
  slot.arrival.join(shards_.plan().device);
  slot.readers.clear();
  slot.readers.add_current(shards_.plan().device);
  for (const Parameter* parameter : slot.unit.parameters) parameter->bind(slot.memory);
  slot.shown = true;
}

void Gatherer::hide(Slot& slot) {
  if (std::exchange(slot.edited, false)) {
    shards_.communicator().keep_weights(slot.unit, slot.memory);
  }
  if (!std::exchange(slot.shown, false)) return;
  for (const Parameter* parameter : slot.unit.parameters) parameter->unbind();
}

void Gatherer::release(Slot& slot) {
  audit(slot);
  hide(slot);
  if (slot.place) {
    used_.erase(*slot.place);
    slot.place.reset();
    used_numel_ -= slot.numel();
  } else {
    std::erase(prefetched_, &slot);
    prefetched_numel_ -= slot.numel();
  }
  give_back(std::exchange(slot.memory, {}));
  report(WeightEvent::Action::release, slot.unit);
}

void Gatherer::release_down_to(int64_t numel) {
  for (auto next = used_.begin(); next != used_.end() && used_numel_ > numel;) {
    Slot& slot = **next++;
    if (slot.pins == 0) release(slot);
  }
}

void Gatherer::release_all() {
  while (!prefetched_.empty()) release(*prefetched_.front());
  release_down_to(0);
  for (Slot* slot : used_) shards_.communicator().keep_weights(slot->unit, slot->memory);
  for (Unit& unit : shards_.units()) unit.secondary_is_current = false;
}

void Gatherer::end(Pass pass) {
  for (Slot* slot : used_) slot->audited.reset();  // Nothing may throw here.
  while (!prefetched_.empty()) release(*prefetched_.front());
  const Plan& plan = shards_.plan();
  const int64_t last = used_.empty() ? 0 : used_.back()->numel();
  release_down_to(pass == Pass::forward ? std::clamp(last, plan.keep_numel, plan.large_keep_numel)
                                        : 0);
  for (Slot* slot : used_) {
    if (slot->pins == 0) hide(*slot);
  }
}

at::Tensor Gatherer::pin(Unit& unit) {
  Slot& slot = *slots_.at(&unit);
  issue(slot, /*wanted=*/true);
  if (!slot.place) use(slot);
  show(slot);
  slot.audited.reset();
  ++slot.pins;
  return slot.memory;
}

void Gatherer::unpin(Unit& unit) {
  Slot& slot = *slots_.at(&unit);
  slot.edited = true;
  if (--slot.pins == 0) release(slot);
}

void Gatherer::adopt(Parameter& parameter) {
  const auto slot = slots_.find(parameter.unit);
  if (slot == slots_.end()) return shards_.adopt(parameter);
  std::unique_lock lock(registry().mutex);
  for (const c10::StorageImpl* each : parameter.storages()) registry().slots.erase(each);
  lock.unlock();
  const auto list_again = c10::make_scope_exit([&] {
    lock.lock();
    for (const c10::StorageImpl* each : parameter.storages()) {
      registry().slots[each] = slot->second.get();
    }
  });
  shards_.adopt(parameter, slot->second->memory);
}

at::Tensor Gatherer::take_memory(const Unit& unit) {
  const at::ScalarType dtype = unit.plan().dtype;
  const int64_t numel = slots_.at(&unit)->capacity;
  std::vector<at::Tensor>& free = free_[{dtype, numel}];
  if (free.empty()) {
    return shards_.context().tracker().allocate(MemoryKind::gathered_weights, shards_.plan().device,
                                                dtype, numel);
  }
  at::Tensor memory = std::move(free.back());
  free.pop_back();
  return memory;
}

void Gatherer::give_back(const at::Tensor& memory) {
  free_[{memory.scalar_type(), memory.numel()}].push_back(memory);
}

void Gatherer::report(WeightEvent::Action action, const Unit& unit) {
  gathered_bytes_ += action == WeightEvent::Action::gather ? unit.bytes() : -unit.bytes();
  if (sink_) sink_({action, unit.name(), unit.bytes(), gathered_bytes_});
}

}  // namespace tessera::zero
