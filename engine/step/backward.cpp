#include "engine/step/backward.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

#include "tessera/error.h"

namespace tessera {
namespace {

/// What a rank says in the exchange that opens backward.
struct BackwardStart {
  static auto fields(auto& self) {
    return std::tie(self.weight, self.expects_update, self.secondaries);
  }

  BatchWeight weight;
  bool expects_update = false;
  std::vector<uint8_t> secondaries;
};

}  // namespace

void Backward::run(const at::Tensor& loss, const BackwardOptions& options) {
  calls_.require_between_calls("Engine::backward");
  const BatchWeight own = accumulator_.weigh(options.weight);
  const auto settle = c10::make_scope_exit([&] {
    sharded_.reducer().settle();
    sharded_.gatherer().use_secondaries({});
    sharded_.ranks().loss_weight = 1;
  });
  // Ranks that disagree on the window are in different calls, which is an error on all.
  const char* name = !accumulator_.no_sync()      ? "backward"
                     : accumulator_.at_boundary() ? "backward at the end of a window"
                                                  : "backward inside a window";
  const zero::Call call{.name = name, .check = [&] { check(loss, options.weight); }};
  const auto message = [&] {
    return BackwardStart{own, accumulator_.expects_update(),
                         sharded_.gatherer().current_secondaries()};
  };
  const auto body = [&](const std::vector<BackwardStart>& all) {
    // Before anything can throw, since a rank that fails still serves the schedule of this call.
    sharded_.gatherer().use_secondaries(zero::of_each(all, &BackwardStart::secondaries));
    accumulator_.begin_backward(zero::of_each(all, &BackwardStart::weight),
                                std::ranges::all_of(all, &BackwardStart::expects_update));
    sharded_.ranks().loss_weight = own.factor;
    timer_.time(&monitor::PhaseTimes::autograd, [&] { run_autograd(loss, options.retain_graph); });
    sharded_.reducer().end();
    model_.statistics().end_batch(/*dropped=*/own.factor == 0);
  };
  timer_.time(&monitor::PhaseTimes::backward, [&] { calls_.run(call, message, body); });
  accumulator_.end_backward(loss, own);
}

void Backward::check(const at::Tensor& loss, std::optional<double> weight) {
  accumulator_.require_complete_gradients();
  accumulator_.require_stored_gradients();
  optimizers_.rescan();
  optimizers_.require_any();
  for (size_t index = 0; index < model_.parameters().size(); ++index) {
    const ModelTensor& each = model_.parameters()[index];
    if (each.trained_at_first || !each.tensor.requires_grad() || optimizers_.group_of(index))
      continue;
    throw UsageError(
        "\"" + each.name() +
        "\" was unfrozen but is in no optimizer; give it to one with Engine::add_parameter_group");
  }
  sharded_.hooks().check_placeholders();
  if (weight && !(std::isfinite(*weight) && *weight >= 0)) {
    throw UsageError(c10::str("Engine::backward: the weight is ", *weight,
                              "; pass what the loss is a mean over, or 0 to drop it"));
  }
  if (weight == 0) return;
  if (!loss.defined() || loss.numel() != 1) {
    throw UsageError(c10::str("Engine::backward: the loss must be one number, and is ",
                              loss.defined() ? c10::str("of shape ", loss.sizes()) : "undefined",
                              "; take its mean"));
  }
  if (!loss.requires_grad()) {
    throw UsageError(
        "Engine::backward: the loss does not depend on anything that trains; compute it with "
        "gradients enabled and some parameter unfrozen, or drop it with {.weight = 0}");
  }
}

void Backward::run_autograd(const at::Tensor& loss, bool retain_graph) {
  // A dropped micro-batch runs too if it can, since its graph may hold collectives.
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) return;
  const double scale = scaler_.scale();
  const offload::CpuCachingAllocator::Pass cached(sharded_.cpu_allocator());
  const at::AutoGradMode with_grad(true);
  sharded_.backward(
      scale == 1 ? loss : loss.to(offload::full_precision(loss.scalar_type())) * scale,
      retain_graph);
}

}  // namespace tessera
