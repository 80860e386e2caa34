#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tessera/trainer.h"

namespace tessera::trainer {

/// Sums up the scores of a step or of an evaluation.
class MetricAccumulator {
 public:
  struct Totals {
    double loss = 0;  ///< NaN if nothing had any weight.
    double weight = 0;
    int64_t peak_rss_bytes = 0;
    Metrics metrics = {};
  };

  /// Returns the batch's weight. A filler has no `samples`, and counts for nothing.
  double add(const Score& score, int64_t samples);
  /// Collective, under the name `call_name`.
  Totals all_reduce(const World& world, const std::string& call_name) const;

 private:
  struct Sum {
    ReduceOp op = ReduceOp::mean;
    double value = 0;
    double weight = 0;
  };
  struct RankTotals;
  using Sums = std::map<std::string, Sum>;

  static void merge(Sums& sums, const std::string& name, const Sum& part);

  /// With their weights. They stay on the device until `all_reduce`, so the host waits only once.
  std::vector<std::pair<at::Tensor, double>> losses_;
  Sums sums_;
};

}  // namespace tessera::trainer
