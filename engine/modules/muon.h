#pragma once

#include <vector>

#include "engine/config/settings.h"
#include "engine/modules/moments.h"

namespace tessera {

struct MuonOptions : MomentOptions<MuonOptions> {
  static MuonOptions for_matrices(const config::MuonSettings& settings);
  static MuonOptions for_others(const config::MuonSettings& settings);
  /// LibTorch's loader needs this one.
  explicit MuonOptions(double rate) : MomentOptions({.lr = rate}) {}

  static void own_fields(auto& self, const auto& visit) {
    visit("orthogonalize", self.orthogonalize);
  }

  /// Muon, with `beta1` as its momentum. Otherwise AdamW.
  bool orthogonalize = false;

 private:
  explicit MuonOptions(const kernels::Adam& adam) : MomentOptions(adam) {}
};

/// Muon (Jordan et al., 2024) for the groups that `orthogonalize`, and AdamW for the others. A
/// tensor of more than two dimensions counts as a matrix with as many rows as its first.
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
