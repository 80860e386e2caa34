// The gradients are made in forward, from each chunk's logits while those are there, so that no
// product is repeated. Only fp16 has to wait for the loss scale, and computes the logits again.

#include "integrations/models/head_loss.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/torch.h>

#include <algorithm>

#include "offload/compute.h"
#include "tessera/error.h"
#include "tessera/language_model.h"

namespace tessera::models {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Each chunk rounds a 16-bit weight's gradient once more.
constexpr int64_t kMostChunks = 16;
constexpr int64_t kRowsOfATile = 128;

struct HeadLoss : torch::autograd::Function<HeadLoss> {
  struct Work {
    int64_t rows = 0;  ///< Of a chunk.
    bool hidden_gradient = false;
    bool weight_gradient = false;
  };

  /// The loss, and the two gradients of `scale` times the loss.
  static variable_list compute(const at::Tensor& hidden, const at::Tensor& weight,
                               const at::Tensor& targets, const Work& work,
                               const at::Tensor& scale) {
    const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);
    const at::ScalarType wide = offload::full_precision(hidden.scalar_type());
    const at::Tensor counts = targets.ne(kIgnoredTarget).unsqueeze(1);
    const at::Tensor classes = targets.unsqueeze(1) * counts;
    const at::Tensor shares = counts.to(wide) / counts.sum().clamp_min(1);
    const at::Tensor factors = scale.defined() ? shares * scale : shares;
    const at::Tensor scores = torch::empty_like(shares);
    const at::Tensor of_hidden = work.hidden_gradient
                                     ? torch::empty_like(hidden, at::MemoryFormat::Contiguous)
                                     : at::Tensor();
    const at::Tensor of_weight =
        work.weight_gradient ? torch::zeros(weight.sizes(), weight.options()) : at::Tensor();
    for (int64_t first = 0; first < hidden.size(0); first += work.rows) {
      const auto chunk = [&](const at::Tensor& all) {
        return all.slice(0, first, first + work.rows);
      };
      at::Tensor logits = torch::mm(chunk(hidden), weight.t());
      const at::Tensor logs = logits.log_softmax(1, wide);
      const at::Tensor own = chunk(scores).copy_(logs.gather(1, chunk(classes)));
      if (!work.hidden_gradient && !work.weight_gradient) continue;
      // The logits' gradient takes their place.
      torch::mul_out(logits, logs.exp_().scatter_(1, chunk(classes), own.expm1()), chunk(factors));
      if (work.hidden_gradient) chunk(of_hidden).copy_(torch::mm(logits, weight));
      if (work.weight_gradient) of_weight.addmm_(logits.t(), chunk(hidden));
    }
    return {-(scores.masked_fill_(~counts, 0) * shares).sum(), of_hidden, of_weight};
  }

  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const at::Tensor& targets, const Work& work) {
    if (hidden.scalar_type() == at::kHalf) {
      context->saved_data["rows"] = work.rows;
      context->save_for_backward({hidden, weight, targets});
      return compute(hidden, weight, targets, {.rows = work.rows}, {})[0];
    }
    const variable_list results = compute(hidden, weight, targets, work, {});
    context->save_for_backward({results[1], results[2]});
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    if (at::GradMode::is_enabled()) {
      throw UsageError(
          "LanguageModel::loss has no second derivative; for one, compute the loss from the logits "
          "of forward");
    }
    variable_list saved = context->get_saved_variables();
    if (context->saved_data.count("rows") > 0) {
      const Work work{context->saved_data["rows"].toInt(), context->needs_input_grad(0),
                      context->needs_input_grad(1)};
      const variable_list results = compute(saved[0], saved[1], saved[2], work, incoming[0]);
      return {results[1], results[2], {}, {}};
    }
    const bool runs_again = torch::autograd::get_current_graph_task_keep_graph();
    for (at::Tensor& each : saved) {
      // Without dimensions, the factor would be rounded to 16 bits first.
      if (each.defined()) each = (runs_again ? each.clone() : each).mul_(incoming[0].view({1, 1}));
    }
    return {saved[0], saved[1], {}, {}};
  }
};

}  // namespace

at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  const at::Tensor sum =
      torch::cross_entropy_loss(logits.to(offload::full_precision(logits.scalar_type())), targets,
                                /*weight=*/{}, at::Reduction::Sum, kIgnoredTarget);
  return sum / targets.ne(kIgnoredTarget).sum().clamp_min(1);
}

at::Tensor head_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                     int64_t chunk_logits) {
  const at::DeviceType device = hidden.device().type();
  const at::ScalarType dtype =
      at::autocast::is_autocast_enabled(device) && weight.scalar_type() != at::kDouble
          ? at::autocast::get_autocast_dtype(device)
          : weight.scalar_type();
  const int64_t rows = std::max(chunk_logits / weight.size(0), hidden.size(0) / kMostChunks);
  const bool trains = at::GradMode::is_enabled();
  const HeadLoss::Work work{.rows = (rows / kRowsOfATile + 1) * kRowsOfATile,
                            .hidden_gradient = trains && hidden.requires_grad(),
                            .weight_gradient = trains && weight.requires_grad()};
  if (hidden.size(0) > work.rows)
    return HeadLoss::apply(hidden.to(dtype), weight.to(dtype), targets, work);
  // One chunk would save nothing, and hold the weight's gradient until backward.
  return mean_cross_entropy(torch::linear(hidden, weight), targets);
}

}  // namespace tessera::models
