#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/pimpl.h>

#include <optional>

#include "tessera/export.h"
#include "tessera/world.h"

namespace tessera {

/// BatchNorm over dimension 1 with the statistics of all ranks' inputs together, which may differ
/// in size. It has the options and the tensor names of LibTorch's BatchNorm.
///
/// Wherever it uses batch statistics, its forward and backward are collective.
/// A finite micro-batch counts in its running statistics even if `backward` gives it weight 0,
/// since the other ranks' samples have already been normalised with it.
class TESSERA_API SyncBatchNormImpl : public torch::nn::Cloneable<SyncBatchNormImpl> {
 public:
  /// `world` is by default that of the engine in whose `forward` it first runs, or else
  /// `World::from_environment()`.
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& given,
                             std::optional<World> world = {});

  at::Tensor forward(const at::Tensor& input);
  void reset() override;

  torch::nn::BatchNormOptions options;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;

 private:
  void track(const at::Tensor& mean, const at::Tensor& variance, const at::Tensor& count);

  std::optional<World> world_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace tessera
