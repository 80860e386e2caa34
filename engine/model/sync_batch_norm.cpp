#include "tessera/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include <utility>

#include "engine/recompute/recomputing.h"
#include "engine/world/world_access.h"
#include "tessera/error.h"

namespace tessera {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct WorldCapsule : torch::CustomClassHolder {
  explicit WorldCapsule(World its) : world(std::move(its)) {}
  World world;
};

/// The sum over ranks, whose gradient is the sum of theirs.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& own, const World& world) {
    context->saved_data["world"] =
        c10::IValue::make_capsule(c10::make_intrusive<WorldCapsule>(world));
    at::Tensor sum = own.clone();
    world.all_reduce(sum);
    return sum;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["world"].toCapsule();
    const World& world = static_cast<const WorldCapsule&>(*capsule).world;
    // The engine multiplies all of this rank's gradients by its own weight, so what comes from the
    // others' losses must be relative to that.
    const double weight = WorldAccess::ranks(world).loss_weight;
    const at::Tensor& own = gradients[0];
    const at::Tensor sum = apply(weight > 0 ? own * weight : at::zeros_like(own), world);
    return {weight > 0 ? sum / weight : sum, {}};
  }
};

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& given,
                                     std::optional<World> world)
    : options(given), world_(std::move(world)) {
  SyncBatchNormImpl::reset();
}

void SyncBatchNormImpl::reset() {
  const int64_t features = options.num_features();
  if (options.affine()) {
    weight = register_parameter("weight", at::ones({features}));
    bias = register_parameter("bias", at::zeros({features}));
  }
  if (options.track_running_stats()) {
    running_mean = register_buffer("running_mean", at::zeros({features}));
    running_var = register_buffer("running_var", at::ones({features}));
    num_batches_tracked = register_buffer("num_batches_tracked", at::zeros({}, at::kLong));
  }
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const int64_t features = options.num_features();
  if (input.dim() < 2 || input.size(1) != features) {
    throw UsageError(c10::str("SyncBatchNorm: the input has shape ", input.sizes(),
                              "; its second dimension must be ", features));
  }
  if (!is_training() && options.track_running_stats()) {
    return at::batch_norm(input, weight, bias, running_mean, running_var, /*training=*/false, 0,
                          options.eps(), /*cudnn_enabled=*/true);
  }
  const World* engines = WorldAccess::in_forward();
  if (!world_) world_ = engines != nullptr ? *engines : World::from_environment();
  std::vector<int64_t> others{0};
  std::vector<int64_t> shape(input.dim(), 1);
  for (int64_t dimension = 2; dimension < input.dim(); ++dimension) others.push_back(dimension);
  shape[1] = features;

  // Each rank's moments are taken about its own mean, and combined in double, where nothing
  // cancels.
  const at::Tensor x = input.to(at::promoteTypes(input.scalar_type(), at::kFloat));
  const int64_t own_count = x.numel() / features;
  const double n = WorldAccess::ranks(*world_).runs_filler ? 0 : static_cast<double>(own_count);
  const auto [own_variance, own_mean] = own_count > 0 ? at::var_mean(x, others, /*unbiased=*/false)
                                                      : std::tuple(x.sum(others), x.sum(others));
  const at::Tensor wide_mean = own_mean.to(at::kDouble);
  const at::Tensor sums = SumOverRanks::apply(
      at::stack({wide_mean, own_variance + wide_mean * wide_mean, at::ones_like(wide_mean)}) * n,
      *world_);
  const at::Tensor count = sums[2][0].detach();
  // Only a rank that has so few itself needs to wait for the device.
  if (n < 2 && count.item<double>() < 2) {
    throw UsageError(
        "SyncBatchNorm: all ranks together have less than two values per channel; "
        "use a larger batch, or call eval()");
  }
  const at::Tensor mean = sums[0] / count;
  const at::Tensor variance = (sums[1] / count - mean * mean).clamp_min(0);
  if (is_training() && options.track_running_stats() && !is_recomputing()) {
    track(mean, variance, count);
  }

  at::Tensor scale = (variance + options.eps()).rsqrt();
  if (options.affine()) scale = scale * weight;
  const at::Tensor centred = x - mean.to(x.dtype()).view(shape);
  const at::Tensor scaled = centred * scale.to(x.dtype()).view(shape);
  return (options.affine() ? scaled + bias.view(shape) : scaled).to(input.scalar_type());
}

void SyncBatchNormImpl::track(const at::Tensor& mean, const at::Tensor& variance,
                              const at::Tensor& count) {
  const at::NoGradGuard no_grad;
  num_batches_tracked.add_(1);
  const double momentum =
      options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
  running_mean.lerp_(mean.to(running_mean.dtype()), momentum);
  running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype()), momentum);
}

}  // namespace tessera
