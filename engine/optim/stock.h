#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>
#include <vector>

#include "kernels/rules.h"

// Between LibTorch's optimizer classes and the rules of the fused update.
namespace tessera::optim {

using torch::optim::Optimizer;
using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamGroup;
using torch::optim::OptimizerParamState;

/// An optimizer that only holds groups, in LibTorch's options classes. Lion uses `AdamWOptions`.
std::shared_ptr<Optimizer> make_fused(const std::vector<OptimizerParamGroup>& groups,
                                      const kernels::Rule& rule);

/// For whoever saves or loads a fused optimizer by itself.
[[noreturn]] void refuse_archives();

/// Whether the fused update stands in for its `step`: it is exactly a stock class, or the above.
bool is_fused(const Optimizer& optimizer);

/// The rule that `options`, of a fused optimizer, state now.
kernels::Rule rule_of(const Optimizer& optimizer, const OptimizerOptions& options);
/// Its hyperparameters, in the order of their declaration.
std::vector<double> numbers_of(kernels::Rule rule);
/// The reverse, into the options of a fused optimizer.
void set_numbers(const Optimizer& optimizer, OptimizerOptions& options,
                 const std::vector<double>& numbers);

// Of any optimizer's options. A getter gives nothing, and a setter false, where they do not tell.
std::optional<double> rate_of(const OptimizerOptions& options);
std::optional<double> decay_of(const OptimizerOptions& options);
bool set_decay(OptimizerOptions& options, double decay);
/// The momentum or the first beta.
std::optional<double> momentum_of(const OptimizerOptions& options);
bool set_momentum(OptimizerOptions& options, double momentum);

/// All that those tell.
struct CommonOptions {
  std::optional<double> rate;
  std::optional<double> decay;
  std::optional<double> momentum;
};
/// By group.
std::vector<CommonOptions> common_options(const Optimizer& optimizer);
void set_common_options(Optimizer& optimizer, const std::vector<CommonOptions>& all);

}  // namespace tessera::optim
