#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/engine/harness/modes.h"

// A training run as plain data, drawn from a seed.
namespace tessera::testing {

enum class Layer { linear, transposed, norm, gain, convolution, wide, attention, again, unused };

struct BlockDraw {
  Layer layer = Layer::linear;
  bool sometimes = false;  ///< Only some micro-batches pass through it.
  bool recomputed = false;
  bool frozen = false;
  std::optional<int64_t> thaws_at = {};
  /// The index of its group. Blocks without one follow no rule.
  std::optional<size_t> group = {};
  bool has_side_optimizer = false;
};

struct GroupDraw {
  double lr_mult = 1;
  std::optional<double> weight_decay = {};
};

enum class Algorithm { adam, adamw, amsgrad, sgd, nesterov, adagrad, rmsprop, lamb, subclass };
enum class Owner { config, factory, object };
enum class Grouping { config, patterns, handles, own_groups };
enum class Schedule { none, config, function, factory, object };

/// How the run is laid out before, or after, its checkpoint.
struct Leg {
  int ranks = 1;
  bool shared_memory = true;
  Mode mode = {};
  std::vector<std::string> settings = {};
  /// Under automatic placement: about the bytes of a simulated device that the model may take.
  std::optional<int> room = {};
  bool slow_update = false;        ///< On the last rank.
  std::vector<int> machines = {};  ///< Of each rank. Empty if all are on one.
};

struct Draw {
  explicit Draw(uint64_t from_seed);
  std::string describe() const;

  uint64_t seed;

  int64_t width;
  bool tokens;  ///< It starts with an embedding, to which the head is tied.
  std::vector<BlockDraw> blocks;

  Algorithm algorithm;
  Owner owner;
  std::vector<GroupDraw> groups;
  Grouping grouping;
  Schedule schedule;
  double clipping;
  at::ScalarType dtype;
  int master_bits = 32, moment_bits = 32;

  int slots;  ///< Micro-batches of all ranks in one step.
  int64_t steps;
  bool weighted;
  bool evaluates;
  std::optional<int64_t> poisoned_step;
  /// Steps that begin with an edit of the weights, or with a micro-batch that is dropped again.
  std::optional<int64_t> edited_step, false_start;
  bool backward_twice;
  /// Steps that begin with a write on one rank, which is refused and undone, or with a reset of the
  /// first block's optimizer state, by the engine's call or through the optimizer's `state()`.
  std::optional<int64_t> lone_write, reset_step;
  bool resets_by_hand;
  /// Steps with `requires_grad` cleared: in the first block throughout, or everywhere after
  /// backward.
  std::optional<int64_t> paused_step, frozen_late;
  bool per_tensor;                      ///< The config declares the main optimizer so.
  std::optional<int64_t> closure_step;  ///< It runs in `step(closure)`, if it runs at one go.

  Leg before, after;
  int64_t saves_at_step;
  int saves_at_micro_step = 0;
  bool saves_asynchronously;
};

}  // namespace tessera::testing
