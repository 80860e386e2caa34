#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>

#include "offload/host_copy.h"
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
  Totals all_reduce(const World& world, const std::string& call_name);

 private:
  struct Sum {
    ReduceOp op = ReduceOp::mean;
    double value = 0;
    double weight = 0;
  };
  struct RankTotals;
  using Sums = std::map<std::string, Sum>;

  static void merge(Sums& sums, const std::string& name, const Sum& part);

  void take_oldest_loss();

  /// With their weights. Each is read once it has arrived, so that the host does not wait for it.
  std::deque<std::pair<offload::HostCopy, double>> losses_;
  Sum loss_;
  Sums sums_;
};

}  // namespace tessera::trainer
