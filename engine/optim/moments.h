#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/serialize.h>
#include <torch/serialize/archive.h>

#include <memory>
#include <type_traits>
#include <vector>

#include "kernels/rules.h"
#include "tessera/error.h"
#include "tessera/optimizers.h"

// What LAMB and Muon share: Adam's hyperparameters and moments, and the loop over parameters.
namespace tessera {

/// The state of one parameter: `step`, `exp_avg` and, where it is needed, `exp_avg_sq`.
using Moments = torch::optim::AdamWParamState;

/// Advances both moving averages by one gradient.
void advance_moments(Moments& moments, const at::Tensor& gradient, double beta1, double beta2);

/// `Derived::own_fields(self, visit)` calls `visit(name, field)` for each field that it adds.
template <class Derived>
struct MomentOptions : torch::optim::OptimizerCloneableOptions<Derived>, HasWeightDecay {
  explicit MomentOptions(const kernels::Adam& adam)
      : lr(adam.lr),
        beta1(adam.beta1),
        beta2(adam.beta2),
        eps(adam.eps),
        weight_decay(adam.weight_decay),
        bias_correction(adam.bias_correction) {}

  double get_lr() const override { return lr; }
  void set_lr(double value) override { lr = value; }
  double get_weight_decay() const override { return weight_decay; }
  void set_weight_decay(double value) override { weight_decay = value; }

  void serialize(torch::serialize::OutputArchive& archive) const override {
    fields(static_cast<const Derived&>(*this),
           [&](const char* name, auto field) { archive.write(name, c10::IValue(field)); });
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    fields(static_cast<Derived&>(*this), [&](const char* name, auto& field) {
      c10::IValue value;
      archive.read(name, value);
      field = value.to<std::remove_reference_t<decltype(field)>>();
    });
  }

  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool bias_correction;

 private:
  static void fields(auto& self, const auto& visit) {
    visit("lr", self.lr);
    visit("beta1", self.beta1);
    visit("beta2", self.beta2);
    visit("eps", self.eps);
    visit("weight_decay", self.weight_decay);
    visit("bias_correction", self.bias_correction);
    Derived::own_fields(self, visit);
  }
};

/// Updates each parameter that has a gradient on its own, on any device, without waiting for it.
template <class Options>
class MomentOptimizer : public torch::optim::Optimizer, public PerTensorOptimizer {
 public:
  MomentOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                  const Options& options)
      : Optimizer(groups, std::make_unique<Options>(options)) {}

  at::Tensor step(LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode with_grad(true);
      loss = closure();
    }
    const at::NoGradGuard no_grad;
    for (const auto& group : param_groups_) {
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        update(parameter, next_step(parameter), dynamic_cast<const Options&>(group.options()));
      }
    }
    return loss;
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize<Moments, Options>(archive, *this);
  }
  void load(torch::serialize::InputArchive& archive) override {
    torch::optim::serialize<Moments, Options>(archive, *this);
  }

 private:
  /// `moments.step()` already counts this update.
  virtual void update(const at::Tensor& parameter, Moments& moments, const Options& options) = 0;

  Moments& next_step(const at::Tensor& parameter) {
    if (parameter.grad().is_sparse()) {
      throw UsageError("LAMB and Muon need dense gradients; build the Embedding without sparse.");
    }
    auto& entry = state_[parameter.unsafeGetTensorImpl()];
    if (!entry) entry = std::make_unique<Moments>();
    auto& moments = static_cast<Moments&>(*entry);
    ++moments.step();
    return moments;
  }
};

}  // namespace tessera
