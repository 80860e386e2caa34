#include "integrations/trainer/metric_accumulator.h"

#include <algorithm>
#include <cmath>

#include "engine/world_access.h"
#include "offload/host/limits.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::trainer {
namespace {

double checked_weight(double weight) {
  if (std::isfinite(weight) && weight >= 0) return weight;
  throw UsageError(c10::str("a task gave the weight ", weight,
                            "; give what the value is a mean over, or 0 to drop it"));
}

}  // namespace

double MetricAccumulator::add(const Score& score, int64_t samples) {
  if (samples == 0) return 0;
  const double weight = checked_weight(score.weight.value_or(samples));
  if (weight > 0) {
    if (!score.loss.defined() || score.loss.numel() != 1) {
      throw UsageError("a task's loss must be one number; take its mean");
    }
    losses_.emplace_back(score.loss.detach(), weight);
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
                                                        const std::string& call_name) const {
  Sum loss;
  for (const auto& [value, weight] : losses_) {
    loss.value += value.item<double>() * weight;
    loss.weight += weight;
  }
  std::vector<std::string> names;
  std::vector<Sum> parts;
  for (const auto& [name, sum] : sums_) {
    names.push_back(name);
    parts.push_back(sum);
  }
  Totals totals;
  Sums all;
  const auto add_up = [&](const zero::Ballots& gathered) {
    for (const std::string& packed : gathered) {
      int64_t peak = 0;
      zero::unpack(packed, loss, peak, names, parts);
      totals.loss += loss.value;
      totals.weight += loss.weight;
      totals.peak_rss_bytes = std::max(totals.peak_rss_bytes, peak);
      for (size_t i = 0; i < names.size(); ++i) merge(all, names[i], parts[i]);
    }
  };
  WorldAccess::ranks(world).sequencer().call(
      {.name = call_name, .ballot = zero::pack(loss, offload::peak_resident_bytes(), names, parts)},
      add_up);
  totals.loss /= totals.weight;
  for (const auto& [name, sum] : all) {
    totals.metrics[name] = sum.op == ReduceOp::mean ? sum.value / sum.weight : sum.value;
  }
  return totals;
}

}  // namespace tessera::trainer
