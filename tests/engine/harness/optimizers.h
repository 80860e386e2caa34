#pragma once

#include "tests/engine/harness/reference.h"

// Optimizers as users write them, each from its published formula.
namespace tessera::testing {

struct PlainOptions : torch::optim::OptimizerCloneableOptions<PlainOptions>, HasWeightDecay {
  explicit PlainOptions(double rate) : lr(rate) {}
  double get_lr() const override { return lr; }
  void set_lr(double value) override { lr = value; }
  double get_weight_decay() const override { return decay; }
  void set_weight_decay(double value) override { decay = value; }
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("lr", lr);
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("lr", value);
    lr = value.toDouble();
  }

  double lr;
  double decay = 0;
};

/// Keeps a step count and two moments for each parameter, in LibTorch's class for them.
class PlainOptimizer : public torch::optim::Optimizer {
 public:
  using State = torch::optim::AdamWParamState;

  PlainOptimizer(const Groups& groups, double lr)
      : Optimizer(groups, std::make_unique<PlainOptions>(lr)) {}

  at::Tensor step(LossClosure /*closure*/ = nullptr) override {
    const at::NoGradGuard no_grad;
    for (const auto& group : param_groups_) {
      for (const at::Tensor& p : group.params()) {
        if (!p.grad().defined()) continue;
        auto& entry = state_[p.unsafeGetTensorImpl()];
        if (!entry) {
          entry = std::make_unique<State>();
          static_cast<State&>(*entry).exp_avg(at::zeros_like(p)).exp_avg_sq(at::zeros_like(p));
        }
        auto& state = static_cast<State&>(*entry);
        ++state.step();
        update(p, state, static_cast<const PlainOptions&>(group.options()));
      }
    }
    return {};
  }

 private:
  virtual void update(const at::Tensor& p, State& state, const PlainOptions& options) = 0;
};

/// RAdam with gradient centralisation and lookahead. Its constructor copies the weights.
class Ranger : public PlainOptimizer {
 public:
  Ranger(const Groups& groups, double lr) : PlainOptimizer(groups, lr) {
    for (const auto& group : param_groups_) {
      for (const at::Tensor& p : group.params())
        slow_[p.unsafeGetTensorImpl()] = p.detach().clone();
    }
  }

 private:
  void update(const at::Tensor& p, State& state, const PlainOptions& options) override {
    at::Tensor g = p.grad();
    if (g.dim() > 1) g = g - g.mean(1, /*keepdim=*/true);
    state.exp_avg().lerp_(g, 0.1);
    state.exp_avg_sq().lerp_(g * g, 0.01);
    const auto t = static_cast<double>(state.step());
    const double fading = std::pow(0.99, t);
    const double rho = 199 - 2 * t * fading / (1 - fading);
    at::Tensor direction = state.exp_avg() / (1 - std::pow(0.9, t));
    if (rho > 5) {
      const double rectifier = std::sqrt((rho - 4) * (rho - 2) * 199 / (195 * 197 * rho));
      direction = direction * rectifier / ((state.exp_avg_sq() / (1 - fading)).sqrt() + 1e-5);
    }
    p.sub_(direction + options.decay * p, options.lr);
    if (state.step() % 3 != 0) return;
    at::Tensor& slow = slow_.at(p.unsafeGetTensorImpl());
    slow = slow.to(p.device()).lerp(p, 0.5);
    p.copy_(slow);
  }

 protected:
  std::map<void*, at::Tensor> slow_;
};

/// Saves what it keeps for each parameter, in LibTorch's usual way.
template <class Base>
struct Saving : Base {
  using Base::Base;
  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize<PlainOptimizer::State, PlainOptions>(archive, *this);
  }
  void load(torch::serialize::InputArchive& archive) override {
    torch::optim::serialize<PlainOptimizer::State, PlainOptions>(archive, *this);
  }
};

class PlainLion : public PlainOptimizer {
  using PlainOptimizer::PlainOptimizer;
  void update(const at::Tensor& p, State& state, const PlainOptions& options) override {
    p.mul_(1 - options.lr * options.decay);
    p.sub_((0.5 * state.exp_avg() + 0.5 * p.grad()).sign(), options.lr);
    state.exp_avg().lerp_(p.grad(), 0.25);
  }
};

class PlainLamb : public PlainOptimizer {
  using PlainOptimizer::PlainOptimizer;
  void update(const at::Tensor& p, State& state, const PlainOptions& options) override {
    state.exp_avg().lerp_(p.grad(), 0.1);
    state.exp_avg_sq().lerp_(p.grad().square(), 0.001);
    const at::Tensor direction = state.exp_avg() / (state.exp_avg_sq().sqrt() + 1e-6);
    const double trust = std::clamp((p.norm() / direction.norm()).item<double>(), 0.01, 10.0);
    p.sub_(direction, options.lr * trust);
  }
};

/// Muon for matrices, and AdamW at a tenth of the rate for the rest.
class PlainMuon : public PlainOptimizer {
  using PlainOptimizer::PlainOptimizer;
  void update(const at::Tensor& p, State& state, const PlainOptions& options) override {
    if (p.dim() < 2) {
      const at::Tensor mean =
          state.exp_avg().lerp_(p.grad(), 0.1) / (1 - std::pow(0.9, state.step()));
      const at::Tensor square =
          state.exp_avg_sq().lerp_(p.grad().square(), 0.05) / (1 - std::pow(0.95, state.step()));
      p.sub_(mean / (square.sqrt() + 1e-6), options.lr / 10);
      return;
    }
    const bool tall = p.size(0) > p.size(1);
    at::Tensor x = 0.05 * p.grad() + 0.95 * state.exp_avg().lerp_(p.grad(), 0.05);
    x = (tall ? x.t() : x) / (x.norm() + 1e-7);
    for (int round = 0; round < 5; ++round) {
      const at::Tensor a = x.mm(x.t());
      x = 3.4445 * x + (-4.7750 * a + 2.0315 * a.mm(a)).mm(x);
    }
    const double aspect = static_cast<double>(p.size(0)) / static_cast<double>(p.size(1));
    p.sub_(tall ? x.t() : x, options.lr * std::sqrt(std::max(1.0, aspect)));
  }
};

/// A subclass of a stock optimizer, which the fused update would get wrong.
struct TwiceSgd : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure /*closure*/) override { return SGD::step(), SGD::step(); }
};

inline Groups one_group(const Net& net) { return {{net.distinct_parameters()}}; }

}  // namespace tessera::testing
