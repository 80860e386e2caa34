#include "integrations/trainer/metric_accumulator.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/world/world_access.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera::trainer {
namespace {

double checked_weight(double weight) {
  if (std::isfinite(weight) && weight >= 0) return weight;
  throw UsageError(c10::str("a task gave the weight ", weight,
                            "; give what the value is a mean over, or 0 to drop it"));
}

}  // namespace

struct MetricAccumulator::RankTotals {
  static auto fields(auto& self) {
    return std::tie(self.loss, self.peak_rss_bytes, self.names, self.sums);
  }

  Sum loss = {};
  int64_t peak_rss_bytes = 0;
  std::vector<std::string> names = {};
  std::vector<Sum> sums = {};
};

double MetricAccumulator::add(const Score& score, int64_t samples) {
  if (samples == 0) return 0;
  const double weight = checked_weight(score.weight.value_or(samples));
  if (weight > 0) {
    if (!score.loss.defined() || score.loss.numel() != 1) {
      throw UsageError("a task's loss must be one number; take its mean");
    }
    while (!losses_.empty() && losses_.front().first.has_arrived()) take_oldest_loss();
    losses_.emplace_back(score.loss, weight);
  }
  for (const auto& [name, metric] : score.metrics) {
    if (name == "loss" || name == "step") {
      throw UsageError(c10::str("the metric name \"", name, "\" is the Trainer's; choose another"));
    }
    const double share = checked_weight(metric.weight.value_or(weight));
    if (metric.op != ReduceOp::mean) {
      merge(sums_, name, {metric.op, metric.value});
    } else {
      merge(sums_, name, {metric.op, share > 0 ? metric.value * share : 0, share});
    }
  }
  return weight;
}

void MetricAccumulator::take_oldest_loss() {
  const auto& [value, weight] = losses_.front();
  loss_.value += value.get().item<double>() * weight;
  loss_.weight += weight;
  losses_.pop_front();
}

void MetricAccumulator::merge(Sums& sums, const std::string& name, const Sum& part) {
  const auto [entry, fresh] = sums.try_emplace(name, part);
  if (fresh) return;
  Sum& sum = entry->second;
  if (sum.op != part.op) {
    throw UsageError("the metric \"" + name + "\" is combined in two ways; give it one ReduceOp");
  }
  sum.weight += part.weight;
  if (sum.op == ReduceOp::mean || sum.op == ReduceOp::sum || std::isnan(part.value)) {
    sum.value += part.value;
  } else {
    sum.value =
        sum.op == ReduceOp::min ? std::min(sum.value, part.value) : std::max(sum.value, part.value);
  }
}

MetricAccumulator::Totals MetricAccumulator::all_reduce(const World& world,
                                                        const std::string& call_name) {
  while (!losses_.empty()) take_oldest_loss();
  RankTotals own{.loss = loss_, .peak_rss_bytes = offload::peak_resident_bytes()};
  for (const auto& [name, sum] : sums_) {
    own.names.push_back(name);
    own.sums.push_back(sum);
  }
  Totals totals;
  Sums all;
  const auto add_up = [&](const std::vector<RankTotals>& gathered) {
    for (const RankTotals& each : gathered) {
      totals.loss += each.loss.value;
      totals.weight += each.loss.weight;
      totals.peak_rss_bytes = std::max(totals.peak_rss_bytes, each.peak_rss_bytes);
      for (size_t i = 0; i < each.names.size(); ++i) merge(all, each.names[i], each.sums[i]);
    }
  };
  WorldAccess::ranks(world).order().call(
      {.name = call_name, .end = zero::Call::End::unconfirmed}, [&] { return own; }, add_up);
  totals.loss /= totals.weight;
  for (const auto& [name, sum] : all) {
    totals.metrics[name] = sum.op == ReduceOp::mean ? sum.value / sum.weight : sum.value;
  }
  return totals;
}

}  // namespace tessera::trainer
