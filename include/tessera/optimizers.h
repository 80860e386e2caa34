#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tessera/config.h"
#include "tessera/export.h"

namespace torch::optim {
class LRScheduler;
class Optimizer;
class OptimizerParamGroup;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace tessera {

/// Builds an optimizer over `groups`, which carry no options yet. While it runs, the parameters
/// are fp32 or fp64 tensors on the device where the optimizer will step.
/// They hold rank 0's values. State that a constructor builds keeps its device and dtype.
using OptimizerFactory = std::function<std::shared_ptr<torch::optim::Optimizer>(
    const std::vector<torch::optim::OptimizerParamGroup>& groups)>;

/// Multiplies each group's base rate. `update` counts the optimizer's applied updates from 0.
using ScheduleFunction = std::function<double(int64_t update)>;

using SchedulerFactory =
    std::function<std::shared_ptr<torch::optim::LRScheduler>(torch::optim::Optimizer&)>;
using PlateauSchedulerFactory =
    std::function<std::shared_ptr<torch::optim::ReduceLROnPlateauScheduler>(
        torch::optim::Optimizer&)>;

/// Where an optimizer comes from. Left empty, it comes from the config.
///
/// The engine's fused kernels replace exactly LibTorch's Adam, AdamW, SGD, Adagrad and RMSprop, and
/// treat sparse gradients as dense. A tied weight that is listed twice is updated once, with a
/// warning.
///
/// Any other class is *opaque*: the engine calls its `step()`, during which a rank holds 8 more
/// bytes for each element that it steps. It never gets a sparse gradient. Unless it is a
/// `PerTensorOptimizer`, rank 0 alone steps it, with rank 0's options. The other ranks receive the
/// rate, decay and momentum that `step()` leaves; read any other member on rank 0.
///
/// The config's Muon selects a tied weight by its first name, and ignores case. It treats a 4-D
/// tensor as one matrix with a row for each index of the first dimension, and any other tensor as a
/// batch of matrices in its last two. It scales each update by sqrt(max(1, size(-2) / size(-1))).
using OptimizerSource =
    std::variant<std::monostate, OptimizerFactory, std::shared_ptr<torch::optim::Optimizer>>;

/// Where a scheduler comes from. Left empty, it comes from the config.
///
/// A single peak in the config, such as `warmup_max_lr`, is scaled for each group by the group's
/// rate over the optimizer's, even for a group that is added later. The optimizer's rate is that of
/// its `defaults()`; for Muon it is `lr`, or else the rate of its matrices. If it is 0, a group
/// peaks at its own rate. Minimum rates, lists of rates and the rate of `LRRangeTest` are scaled
/// only by `lr_mult`. There is a warning if `LRRangeTest` ignores a group's rate, if a group peaks
/// below the minimum, or if no group has the optimizer's rate.
using SchedulerSource =
    std::variant<std::monostate, ScheduleFunction, SchedulerFactory, PlateauSchedulerFactory,
                 std::shared_ptr<torch::optim::LRScheduler>,
                 std::shared_ptr<torch::optim::ReduceLROnPlateauScheduler>>;

enum class ParameterKind {
  bias,       ///< Its own name, without its module's, contains "bias".
  norm,       ///< It belongs to a module whose class name has the word "Norm".
  embedding,  ///< It belongs to a module whose class name has the word "Embedding".
};

/// Parameters that share a rate and a decay. What it leaves unset comes from the optimizer.
///
/// It holds `params`, and every parameter that fits one of `match` (if given) and one of `kinds`
/// (if given). In a pattern, `*` stands for any text and `?` for one character. A pattern
/// fits a parameter if it fits its whole name, or that of a module above it.
///
/// A rule that lists a parameter in `params` wins over all that only fit it. A pattern that fits
/// nothing gets a warning, and an empty group keeps its place. An optimizer object keeps its own
/// groups in their places: if a rule covers only part of one, that part moves to a new last group.
/// Muon splits groups into matrices and the rest in the same way.
struct ParameterGroup {
  std::vector<at::Tensor> params = {};
  std::vector<std::string> match = {};
  std::vector<ParameterKind> kinds = {};
  std::optional<double> lr = {};
  std::optional<double> weight_decay = {};
  double lr_mult = 1;
  double decay_mult = 1;
};

/// A further optimizer of an engine. It adds to, or overrides, the config's entry of that name.
struct NamedOptimizer {
  std::string name;
  /// Its parameters, by handle or by pattern. An optimizer object brings its own.
  std::vector<at::Tensor> params = {};
  std::vector<std::string> match = {};
  OptimizerSource optimizer = {};
  SchedulerSource scheduler = {};
  std::vector<ParameterGroup> parameter_groups = {};
  /// The limit on the norm of its own gradients; 0 is off. Unset, it is the config's.
  std::optional<double> gradient_clipping = {};
  bool maximize = false;
};

/// Add this base to the options class of an optimizer of your own, so that parameter groups can
/// set its decay. LibTorch's options classes, and classes derived from them, do not need it.
class TESSERA_API HasWeightDecay {
 public:
  virtual ~HasWeightDecay() = default;
  virtual double get_weight_decay() const = 0;
  virtual void set_weight_decay(double weight_decay) = 0;
};

/// Add this base to an optimizer of your own if its update of each tensor depends on no other
/// tensor. Its tensors are then spread over the ranks, instead of being stepped all together.
/// They are spread by size. The ranks compare its options as far as those serialise themselves.
class TESSERA_API PerTensorOptimizer {
 public:
  virtual ~PerTensorOptimizer() = default;
};

/// Makes `name` a valid `optimizer.type` in this process. `params` is that section's "params".
TESSERA_API void register_optimizer(
    const std::string& name,
    std::function<std::shared_ptr<torch::optim::Optimizer>(
        const std::vector<torch::optim::OptimizerParamGroup>& groups, const Config& params)>
        make);

/// Makes `name` a valid `scheduler.type` in this process. `make` returns a function or an object.
TESSERA_API void register_scheduler(
    const std::string& name,
    std::function<SchedulerSource(torch::optim::Optimizer& optimizer, const Config& params)> make);

}  // namespace tessera
