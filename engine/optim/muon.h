#pragma once

#include <vector>

#include "engine/config/settings.h"
#include "engine/optim/moments.h"

namespace tessera {

struct MuonOptions : MomentOptions<MuonOptions> {
  static MuonOptions for_matrices(const config::MuonSettings& settings);
  static MuonOptions for_others(const config::MuonSettings& settings);
  /// LibTorch's loader needs this one.
  explicit MuonOptions(double rate) : MomentOptions({.lr = rate}) {}

  static void own_fields(auto& self, const auto& visit) {
    visit("orthogonalize", self.orthogonalize);
    visit("decoupled_decay", self.decoupled_decay);
  }

  /// Muon, with `beta1` as its momentum. Otherwise Adam.
  bool orthogonalize = false;
  /// Whether that is AdamW. If not, it adds the decay to the gradient.
  bool decoupled_decay = true;

 private:
  explicit MuonOptions(const kernels::Adam& adam)
      : MomentOptions(adam), decoupled_decay(adam.decoupled_decay) {}
};

/// Muon (Jordan et al., 2024) as DeepSpeed states it for the groups that `orthogonalize`, and Adam
/// for the others. A tensor of four dimensions is a filter, which counts as a matrix with as many
/// rows as its first. Any other is a batch of matrices in its last two.
class Muon : public MomentOptimizer<MuonOptions> {
 public:
  /// Every group starts as one of matrices. Change one with its `set_options`.
  Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups,
       const config::MuonSettings& settings)
      : MomentOptimizer(groups, MuonOptions::for_matrices(settings)) {}

 private:
  void update(const at::Tensor& parameter, Moments& moments, const MuonOptions& options) override;
};

}  // namespace tessera
