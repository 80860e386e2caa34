#pragma once

#include <vector>

#include "engine/config/settings.h"
#include "engine/optim/moments.h"

namespace tessera {

struct LambOptions : MomentOptions<LambOptions> {
  explicit LambOptions(const config::LambSettings& settings);
  /// LibTorch's loader needs this one.
  explicit LambOptions(double rate) : LambOptions(config::LambSettings{.adam = {.lr = rate}}) {}

  static void own_fields(auto& self, const auto& visit) {
    visit("eps_inside_sqrt", self.eps_inside_sqrt);
    visit("max_coeff", self.max_coeff);
    visit("min_coeff", self.min_coeff);
  }

  bool eps_inside_sqrt;
  double max_coeff;  ///< The limits of the trust ratio.
  double min_coeff;
};

/// LAMB (You et al., 2020) as DeepSpeed states it, with one trust ratio per whole tensor.
class Lamb : public MomentOptimizer<LambOptions> {
 public:
  /// `settings` hold for the groups that have no options.
  Lamb(const std::vector<torch::optim::OptimizerParamGroup>& groups,
       const config::LambSettings& settings)
      : MomentOptimizer(groups, LambOptions(settings)) {}

 private:
  void update(const at::Tensor& parameter, Moments& moments, const LambOptions& options) override;
};

}  // namespace tessera
