#include "zero/gradient_hooks.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <utility>

#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

using torch::autograd::PostAccumulateGradHook;
using torch::autograd::impl::post_acc_grad_hooks;

/// Of all engines. Hooks run on autograd's threads, so this cannot be per thread.
std::atomic<int> backwards_running = 0;

constexpr const char* kSetByHand =
    "was set by hand, and the engine takes gradients only from Engine::backward; add a term to the "
    "loss, or change the gradient in Tensor::register_hook";
constexpr const char* kCleared =
    "was cleared between backward and step, but the engine has it already; to drop the window's "
    "gradients, call Engine::zero_grad on every rank";

std::string placeholder_message(const std::string& name) {
  return "The gradient of \"" + name +
         "\" belongs to the tessera engine, which has sharded it. Engine::step clips and applies "
         "it: remove clip_grad_norm_ (set gradient_clipping in the config), optimizer->step() and "
         "zero_grad(). To read it, call Engine::get_gradient or Engine::get_global_grad_norm.";
}

}  // namespace

/// Autograd has one slot for this kind of hook, so it runs the one that it displaced first.
class GradientHooks::Hook : public PostAccumulateGradHook {
 public:
  Hook(GradientHooks& hooks, const Parameter& parameter,
       std::unique_ptr<PostAccumulateGradHook> displaced)
      : earlier(std::move(displaced)), hooks_(hooks), parameter_(parameter) {}

  static Hook* of(const at::Tensor& tensor) {
    if (torch::autograd::impl::get_autograd_meta(tensor) == nullptr) return nullptr;
    return dynamic_cast<Hook*>(post_acc_grad_hooks(tensor).get());
  }

  void operator()(const at::Tensor& tensor) override {
    if (earlier) (*earlier)(tensor);
    hooks_.arrive(parameter_);
  }

  std::unique_ptr<PostAccumulateGradHook> earlier;

 private:
  GradientHooks& hooks_;
  const Parameter& parameter_;
};

GradientHooks::GradientHooks(const std::deque<Parameter>& parameters,
                             std::function<bool(const Parameter&)> trains, Take take)
    : parameters_(parameters),
      trains_(std::move(trains)),
      take_(std::move(take)),
      entries_(parameters.size()) {
  install();
}

GradientHooks::~GradientHooks() {
  for (const Parameter& parameter : parameters_) {
    const Entry& entry = entries_[parameter.index];
    if (Hook* hook = Hook::of(parameter.tensor)) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter.tensor, std::move(hook->earlier));
    }
    if (entry.remover) parameter.tensor.remove_hook(*entry.remover);
    parameter.tensor.mutable_grad().reset();
  }
}

bool GradientHooks::is_hooked(const at::Tensor& parameter) {
  return Hook::of(parameter) != nullptr;
}

void GradientHooks::install() {
  for (const Parameter& parameter : parameters_) {
    const at::Tensor& tensor = parameter.tensor;
    if (!is_hooked(tensor)) {
      torch::autograd::impl::materialize_autograd_meta(tensor);
      auto& slot = post_acc_grad_hooks(tensor);
      slot = std::make_unique<Hook>(*this, parameter, std::move(slot));
    }
    Entry& entry = entries_[parameter.index];
    if (entry.remover || !tensor.requires_grad()) continue;
    entry.placeholder = parameter.vacant(tensor.options(), placeholder_message(parameter.name));
    entry.remover = tensor.register_hook([&tensor, &entry](const at::Tensor& /*gradient*/) {
      if (tensor.grad().is_same(entry.placeholder)) tensor.mutable_grad().reset();
      entry.has_placeholder = false;
    });
  }
}

void GradientHooks::arrive(const Parameter& parameter) {
  const at::Tensor gradient = std::move(parameter.tensor.mutable_grad());
  if (!gradient.defined() || !trains_(parameter)) return;
  if (backwards_running == 0) {
    throw UsageError("loss.backward() reached \"" + parameter.name +
                     "\", which a tessera engine trains; call engine.backward(loss) instead, or "
                     "torch::autograd::grad for a gradient that is not for training");
  }
  const PauseInterception pause;
  if (running_) take_(parameter, gradient);
}

void GradientHooks::backward(const at::Tensor& loss, bool retain_graph) {
  install();
  {
    ++backwards_running;
    running_ = true;
    const auto stop = c10::make_scope_exit([this] {
      running_ = false;
      --backwards_running;
    });
    torch::autograd::backward({loss}, {}, retain_graph);
  }
  for (const Parameter& parameter : parameters_) {
    if (parameter.tensor.requires_grad() && trains_(parameter)) {
      parameter.tensor.mutable_grad() = entries_[parameter.index].placeholder;
      entries_[parameter.index].has_placeholder = true;
    }
  }
}

void GradientHooks::check_placeholders() {
  for (const Parameter& parameter : parameters_) {
    const Entry& entry = entries_[parameter.index];
    const at::Tensor& gradient = parameter.tensor.grad();
    if (gradient.defined() ? gradient.is_same(entry.placeholder) : !entry.has_placeholder) continue;
    const char* what = gradient.defined() ? kSetByHand : kCleared;
    clear_placeholders();
    throw UsageError("the gradient of \"" + parameter.name + "\" " + what);
  }
}

void GradientHooks::clear_placeholders() {
  for (const Parameter& parameter : parameters_) {
    parameter.tensor.mutable_grad().reset();
    entries_[parameter.index].has_placeholder = false;
  }
}

}  // namespace tessera::zero
