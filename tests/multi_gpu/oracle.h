#pragma once

#include <algorithm>
#include <functional>

#include "tests/engine/harness/reference.h"
#include "tests/multi_gpu/fixture.h"

namespace tessera::testing {

using MakeNet = std::function<std::shared_ptr<Net>()>;

inline constexpr int64_t kUpdates = 4;
inline constexpr double kRate = 2e-4;
/// Above the rounding noise of a gradient that should be 0, which Adam would take for a direction.
inline constexpr double kEps = 1e-5;
inline constexpr double kClipping = 1;

/// An engine for a large net. It must have nothing to warn of, such as a fallback from NCCL.
inline Engine large_engine(const Mode& mode, const ModulePtr& model,
                           const std::vector<std::string>& more = {}) {
  auto settings = sized(default_units(), std::vector<std::string>());
  settings.push_back(c10::str("optimizer.params.lr=", kRate));
  settings.push_back(c10::str("optimizer.params.eps=", kEps));
  settings.push_back(c10::str("gradient_clipping=", kClipping));
  settings.insert(settings.end(), more.begin(), more.end());
  const auto log = [](LogLevel level, std::string_view line) {
    EXPECT_NE(level, LogLevel::warning) << line;
  };
  return mode.engine(model, settings, {.log = log});
}

/// Plain LibTorch's training of a net, on the same device.
///
/// Note [Limits of parity]: a GPU's sums change their order from run to run, and in 16 bits a last
/// bit can flip a weight. So LibTorch trains twice, with rates that differ by a weight's last bit,
/// and the limits are at least four times the gaps between those runs. A third run loses one
/// gradient once. It must exceed the limit, or else the comparison would show nothing.
class Oracle {
 public:
  /// `like` gives the dtype and the accumulation.
  Oracle(const MakeNet& make, const Mode& like) {
    expected_ = train_plainly(make, like, kRate, Fault::none);
    const Gaps own = gaps_of(train_plainly(make, like, kRate * (1 + 1e-5), Fault::none));
    const Gaps least = like.dtype == at::kFloat ? Gaps{5e-3, 1e-3} : Gaps{0.1, 1e-2};
    limits_ = {std::max(least.weights, 4 * own.weights), std::max(least.norms, 4 * own.norms)};
    expect_to_hold({"LibTorch again", kWeights, own.weights});
    expect_to_hold({"LibTorch again", kNorms, own.norms});
    const Gaps faulty = gaps_of(train_plainly(make, like, kRate, Fault::lost_gradient));
    expect_to_hold({"LibTorch with a fault", kWeights, faulty.weights, {}, limits_.weights});
  }

  /// Trains a net from `make` in that mode, and returns its engine.
  Engine expect_parity(const MakeNet& make, const Mode& mode,
                       const std::vector<std::string>& settings) const {
    torch::manual_seed(rank());  // Every rank but the first starts from other weights.
    const auto net = make();
    Engine engine = large_engine(mode, net, settings);
    torch::manual_seed(kDropoutSeed);
    std::vector<double> norms = train(engine, *net, kUpdates);
    const Gaps found = gaps_of({engine.state_dict(), std::move(norms)});
    expect_to_hold({row_of(mode), kWeights, found.weights, limits_.weights});
    expect_to_hold({row_of(mode), kNorms, found.norms, limits_.norms});
    return engine;
  }

 private:
  static constexpr const char* kWeights = "Gap in the weights";
  static constexpr const char* kNorms = "Gap in the gradient norm";
  static constexpr uint64_t kDropoutSeed = 7;

  enum class Fault { none, lost_gradient };

  struct Trained {
    StateDict weights;
    std::vector<double> norms;
  };

  struct Gaps {
    double weights = 0;  ///< Of the worst tensor, as a share of the distance that it has moved.
    double norms = 0;    ///< Of the worst update, relative.
  };

  static StateDict weights_of(const Net& net) {
    StateDict weights;
    for (const auto& item : net.named_parameters()) {
      weights.insert(item.key(), item->detach().cpu());
    }
    return weights;
  }

  Trained train_plainly(const MakeNet& make, const Mode& like, double rate, Fault fault) {
    const auto on_device = [&] {
      torch::manual_seed(0);
      auto net = make();
      net->to(like.device());
      return net;
    };
    const auto net = on_device();
    const std::vector<at::Tensor> parameters = net->parameters();
    Reference plain(
        net, like.accumulation,
        std::make_shared<torch::optim::AdamW>(parameters, gentle_adamw().lr(rate).eps(kEps)));
    // Mode's loss scale for fp16.
    const double loss_scale = like.dtype == at::kHalf ? 256 : 1;
    if (like.dtype != at::kFloat) plain.compute_with(on_device(), like.dtype, loss_scale);
    if (start_.is_empty()) start_ = weights_of(*net);
    torch::manual_seed(kDropoutSeed);
    std::vector<double> norms;
    for (int64_t step = 0; step < kUpdates; ++step) {
      plain.accumulate(step);
      norms.push_back(torch::nn::utils::clip_grad_norm_(parameters, kClipping));
      if (fault == Fault::lost_gradient && step == 0) parameters[2].grad().zero_();
      plain.optimizer->step();
    }
    return {weights_of(*net), norms};
  }

  Gaps gaps_of(const Trained& actual) const {
    const auto raise = [](double& worst, double gap) {
      if (std::isnan(gap) || gap > worst) worst = gap;
    };
    const auto distance = [](const at::Tensor& a, const at::Tensor& b) {
      return (a - b).norm().item<double>();
    };
    Gaps gaps;
    for (const auto& item : expected_.weights) {
      raise(gaps.weights,
            distance(actual.weights[item.key()], *item) / distance(start_[item.key()], *item));
    }
    for (size_t i = 0; i < expected_.norms.size(); ++i) {
      raise(gaps.norms, std::abs(actual.norms[i] / expected_.norms[i] - 1));
    }
    return gaps;
  }

  StateDict start_;
  Trained expected_;
  Gaps limits_;
};

}  // namespace tessera::testing
