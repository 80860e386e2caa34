#include "tests/engine/property/draw.h"

#include <numeric>
#include <random>
#include <sstream>

namespace tessera::testing {
namespace {

/// The standard's distributions differ between libraries, and a seed must mean one run everywhere.
class Dice {
 public:
  explicit Dice(uint64_t seed) : bits_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool one_in(int chances) { return between(1, chances) == 1; }
  template <class T>
  T of(std::initializer_list<T> values) {
    return std::data(values)[bits_() % values.size()];
  }
  template <class Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(between(0, static_cast<int>(last)));
  }
  /// From 1 to 8192, with each order of magnitude equally likely.
  int size() { return between(1, 1 << between(1, 13)); }

 private:
  std::mt19937_64 bits_;
};

BlockDraw draw_block(Dice& dice, int groups) {
  BlockDraw block{.layer = dice.up_to(Layer::unused),
                  .sometimes = dice.one_in(4),
                  .recomputed = dice.one_in(4),
                  .frozen = dice.one_in(5),
                  .has_side_optimizer = dice.one_in(10)};
  if (block.frozen && dice.one_in(2)) block.thaws_at = dice.between(1, 4);
  const int group = dice.between(0, groups);
  if (group < groups && !block.has_side_optimizer) block.group = group;
  return block;
}

Leg draw_leg(Dice& dice, at::ScalarType dtype) {
  Leg leg{.ranks = dice.of({1, 2, 2, 3, 3, 4}),
          .shared_memory = !dice.one_in(4),
          .mode = {.stage = dice.of({0, 1, 2, 3, 3}),
                   .offload = dice.up_to(Offload::nvme),
                   .place = dice.of({Place::cpu, Place::cpu, Place::late, Place::early}),
                   .dtype = dtype}};
  const auto sometimes = [&](int chances, const char* key, const auto& value) {
    if (dice.one_in(chances)) leg.settings.push_back(c10::str(key, "=", value));
  };
  sometimes(2, "tessera.unit_size", dice.size());
  sometimes(8, "tessera.units", "'b?'");
  sometimes(8, "tessera.synchronous", "true");
  sometimes(4, "zero_optimization.overlap_comm", "false");
  for (const char* key :
       {"reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "prefetch_bucket_size",
        "max_live_parameters", "max_reuse_distance", "model_persistence_threshold"}) {
    const int size = dice.size() - 1;
    sometimes(4, c10::str("zero_optimization.", key).c_str(), size);
  }
  sometimes(2, "zero_optimization.stage3_param_persistence_threshold", dice.of({0, 20, 1000}));
  if (leg.mode.offload == Offload::none) return leg;
  sometimes(4, "zero_optimization.offload_optimizer.ratio", dice.of({0.3, 0.7}));
  sometimes(4, "zero_optimization.offload_optimizer.buffer_count", dice.between(0, 2));
  sometimes(4, "zero_optimization.offload_optimizer.device", dice.of({"none", "cpu"}));
  if (leg.mode.stage < 3) return leg;
  sometimes(4, "zero_optimization.offload_param.buffer_count", dice.between(0, 2));
  sometimes(4, "zero_optimization.offload_param.device", dice.of({"none", "cpu"}));
  return leg;
}

void draw_overlap_and_placement(Dice& dice, Leg& leg) {
  if (!dice.one_in(3))
    leg.settings.push_back(c10::str("tessera.overlap_update=", dice.of({"true", "true", "false"})));
  leg.slow_update = dice.one_in(2);
  if (!dice.one_in(4)) return;
  leg.settings.emplace_back("tessera.placement=auto");
  leg.room = 64 * dice.size();
}

void draw_compact_state(Dice& dice, Draw& draw) {
  using enum Algorithm;
  if (draw.algorithm == lamb || draw.algorithm == subclass || draw.dtype == at::kDouble) return;
  if (c10::elementSize(draw.dtype) == 2) draw.master_bits = dice.of({32, 24, 24, 16});
  const bool has_moments =
      draw.algorithm != amsgrad && draw.algorithm != adagrad && draw.algorithm != rmsprop;
  if (has_moments && (draw.master_bits < 32 || dice.one_in(4))) draw.moment_bits = dice.of({16, 8});
  for (Leg* leg : {&draw.before, &draw.after}) {
    leg->settings.push_back(c10::str("tessera.master_bits=", draw.master_bits));
    leg->settings.push_back(c10::str("tessera.moment_bits=", draw.moment_bits));
    leg->settings.push_back(c10::str("tessera.rounding_seed=", dice.between(0, 9)));
  }
}

void spread_over_more_ranks(Dice& dice, Draw& draw) {
  draw.before.ranks = dice.of({4, 6});
  draw.after.ranks = dice.of({draw.before.ranks, draw.before.ranks, draw.after.ranks});
  draw.slots = std::lcm(draw.before.ranks, draw.after.ranks);
  if (draw.slots <= 6) draw.slots *= dice.between(1, 2);
  for (Leg* leg : {&draw.before, &draw.after}) leg->mode.accumulation = draw.slots / leg->ranks;
  draw.saves_at_micro_step =
      draw.before.ranks == draw.after.ranks ? dice.between(0, draw.after.mode.accumulation - 1) : 0;
}

int draw_divisor(Dice& dice, int number) {
  while (true) {
    if (const int divisor = dice.between(1, number); number % divisor == 0) return divisor;
  }
}

void draw_groups(Dice& dice, Leg& leg) {
  const int machines = dice.one_in(2) ? dice.between(1, leg.ranks) : 1;
  for (int rank = 0; machines > 1 && rank < leg.ranks; ++rank)
    leg.machines.push_back(rank * machines / leg.ranks);
  if (dice.one_in(2)) {
    for (int last = static_cast<int>(leg.machines.size()) - 1; last > 0; --last)
      std::swap(leg.machines[last], leg.machines[dice.between(0, last)]);
  }
  int size = leg.ranks;
  if (leg.ranks % machines == 0 && dice.one_in(4)) {
    size /= machines;
    leg.settings.emplace_back("tessera.shard_size=node");
  } else if (!dice.one_in(3)) {
    size = draw_divisor(dice, leg.ranks);
    leg.settings.push_back(
        c10::str(dice.of({"tessera.shard_size=", "zero_optimization.mics_shard_size="}), size));
  }
  leg.settings.push_back(
      c10::str("zero_optimization.zero_hpz_partition_size=", draw_divisor(dice, size)));
}

template <class Enum>
const char* name_of(Enum value, std::initializer_list<const char*> names) {
  return std::data(names)[static_cast<size_t>(value)];
}

void describe_block(std::ostream& out, const BlockDraw& block) {
  out << name_of(block.layer, {"linear", "transposed", "norm", "gain", "convolution", "wide",
                               "attention", "again", "unused"});
  if (block.sometimes) out << " sometimes";
  if (block.recomputed) out << " recomputed";
  if (block.frozen) out << " frozen";
  if (block.thaws_at) out << " until " << *block.thaws_at;
  if (block.group) out << " in group " << *block.group;
  if (block.has_side_optimizer) out << " with the side optimizer";
}

}  // namespace

Draw::Draw(uint64_t from_seed) : seed(from_seed) {
  Dice dice(seed);
  algorithm = dice.up_to(Algorithm::subclass);
  owner = dice.up_to(Owner::object);
  if (algorithm == Algorithm::subclass && owner == Owner::config) owner = Owner::factory;
  const bool object = owner == Owner::object;
  grouping = dice.up_to(object ? Grouping::own_groups : Grouping::handles);
  schedule = dice.up_to(object ? Schedule::object : Schedule::factory);
  groups.resize(dice.between(0, 3));
  for (GroupDraw& group : groups) {
    group.lr_mult = dice.of({0.0, 0.25, 0.5, 1.0, 1.5});
    if (dice.one_in(2) && algorithm != Algorithm::lamb) group.weight_decay = dice.of({0.0, 0.3});
  }
  clipping = dice.of({0.0, 0.1, 1.0});
  dtype = dice.of({at::kFloat, at::kFloat, at::kFloat, at::kFloat, at::kBFloat16, at::kHalf});

  width = dice.between(3, 13);
  tokens = dice.one_in(2);
  blocks.resize(dice.between(1, 6));
  for (BlockDraw& block : blocks) block = draw_block(dice, static_cast<int>(groups.size()));

  steps = dice.between(4, 7);
  weighted = dice.one_in(3);
  evaluates = dice.one_in(3);
  if (dice.one_in(5)) poisoned_step = dice.between(0, 3);

  before = draw_leg(dice, dtype);
  after = draw_leg(dice, dtype);
  slots = std::lcm(before.ranks, after.ranks);
  if (slots <= 4) slots *= dice.between(1, 3);
  before.mode.accumulation = slots / before.ranks;
  after.mode.accumulation = slots / after.ranks;
  saves_at_step = dice.between(0, static_cast<int>(steps) - 1);
  // An open window resumes only on as many ranks.
  if (before.ranks == after.ranks) saves_at_micro_step = dice.between(0, slots / after.ranks - 1);
  saves_asynchronously = dice.one_in(3);

  if (dice.one_in(3)) edited_step = dice.between(0, 3);
  if (dice.one_in(3)) false_start = dice.between(0, 3);
  backward_twice = !weighted && dice.one_in(4);

  for (std::optional<int64_t>* step : {&lone_write, &reset_step, &paused_step, &frozen_late}) {
    if (dice.one_in(3)) *step = dice.between(0, 3);
  }
  // LibTorch's Adagrad cannot step without the state that its constructor made.
  resets_by_hand = dice.one_in(2) && algorithm != Algorithm::adagrad;
  per_tensor = dice.one_in(2);
  for (Leg* leg : {&before, &after}) draw_overlap_and_placement(dice, *leg);
  if (dice.one_in(4) && dtype == at::kFloat)
    dtype = before.mode.dtype = after.mode.dtype = at::kDouble;
  if (dice.one_in(2)) closure_step = dice.between(0, 3);
  draw_compact_state(dice, *this);
  if (dice.one_in(3)) spread_over_more_ranks(dice, *this);
  for (Leg* leg : {&before, &after}) draw_groups(dice, *leg);
}

std::string Draw::describe() const {
  std::ostringstream out;
  out << "draw " << seed << ": width " << width << (tokens ? ", tokens" : "");
  for (const BlockDraw& block : blocks) describe_block(out << "; ", block);
  out << "\n  "
      << name_of(algorithm, {"Adam", "AdamW", "AMSGrad", "SGD", "Nesterov", "Adagrad", "RMSprop",
                             "LAMB", "a subclass"})
      << " from " << name_of(owner, {"the config", "a factory", "an object"}) << ", "
      << groups.size() << " groups by "
      << name_of(grouping, {"the config", "patterns", "handles", "the object"}) << ", schedule "
      << name_of(schedule, {"none", "config", "function", "factory", "object"}) << ", clipping "
      << clipping << "\n  " << steps << " steps" << (weighted ? ", weighted" : "")
      << (evaluates ? ", with evaluation" : "");
  if (poisoned_step) out << ", NaN in step " << *poisoned_step;
  if (edited_step) out << ", an edit in step " << *edited_step;
  if (false_start) out << ", a false start in step " << *false_start;
  if (lone_write) out << ", a write on one rank in step " << *lone_write;
  if (reset_step)
    out << ", a reset " << (resets_by_hand ? "by hand " : "") << "in step " << *reset_step;
  if (paused_step) out << ", b0 frozen in step " << *paused_step;
  if (frozen_late) out << ", all frozen after backward in step " << *frozen_late;
  if (closure_step) out << ", a closure in step " << *closure_step;
  if (per_tensor) out << ", declared per-tensor";
  if (backward_twice) out << ", two backward passes";
  out << ", saved " << (saves_asynchronously ? "asynchronously " : "") << "after " << saves_at_step
      << " steps and " << saves_at_micro_step << " micro-steps";
  for (const Leg* leg : {&before, &after}) {
    out << "\n  " << leg->ranks << " ranks" << (leg->shared_memory ? ", " : " over TCP, ")
        << leg->mode.name();
    for (const std::string& setting : leg->settings) out << ' ' << setting;
    if (!leg->machines.empty()) out << ", on the machines " << c10::Join(" ", leg->machines);
    if (leg->room) out << ", room for " << *leg->room << " bytes";
    if (leg->slow_update) out << ", a slow update";
  }
  return out.str();
}

}  // namespace tessera::testing
