#include "integrations/trainer/loss_autocast.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

namespace tessera::trainer {
namespace {

// It lies above autograd, and LibTorch leaves it to a back end for hardware that tessera lacks. The
// device's own autocast would change the model's other operators too.
constexpr c10::DispatchKey kLossKey = c10::DispatchKey::AutocastIPU;

bool is_tensor_of(const c10::IValue& value, at::ScalarType dtype) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() == dtype;
}

void widen_and_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (std::ranges::any_of(arguments, [](auto& each) { return is_tensor_of(each, at::kFloat); })) {
    for (c10::IValue& each : arguments) {
      if (!is_tensor_of(each, at::kBFloat16) && !is_tensor_of(each, at::kHalf)) continue;
      each = each.toTensor().to(at::kFloat);
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLossKey), stack);
}

struct LossKernels {
  LossKernels() {
    all.fallback(torch::CppFunction::makeFallthrough());
    // The other losses are made of operators that promote their arguments.
    for (const char* name : {"binary_cross_entropy", "binary_cross_entropy_with_logits",
                             "huber_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss"}) {
      aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&widen_and_call>());
    }
  }

  torch::Library all{torch::Library::IMPL, "_", kLossKey, __FILE__, __LINE__};
  torch::Library aten{torch::Library::IMPL, "aten", kLossKey, __FILE__, __LINE__};
};

}  // namespace

LossAutocast::LossAutocast(at::ScalarType model_dtype) {
  if (c10::elementSize(model_dtype) > 2) return;
  // Never destroyed: the dispatcher may go first at exit.
  [[maybe_unused]] static const auto* const kernels = new LossKernels;
  c10::impl::tls_set_dispatch_key_included(kLossKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kLossKey, false);
}

LossAutocast::~LossAutocast() {
  c10::impl::tls_set_dispatch_key_included(kLossKey, before_.included_.has(kLossKey));
  c10::impl::tls_set_dispatch_key_excluded(kLossKey, before_.excluded_.has(kLossKey));
}

}  // namespace tessera::trainer
