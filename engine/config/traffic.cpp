#include "engine/config/traffic.h"

#include <algorithm>

namespace tessera::config {
namespace {

/// All the groups of one kind, each of `size` ranks that are `stride` apart.
struct Groups {
  int on_a_machine(int ranks_per_machine) const {
    return std::clamp(ranks_per_machine / stride, 1, size);
  }

  int size = 1;
  int stride = 1;
};

class TrafficCount {
 public:
  TrafficCount(int ranks_per_machine, Route route) : ranks_(ranks_per_machine), route_(route) {}

  /// An all-gather or reduce-scatter of a buffer of `bytes` in every group.
  void add(Groups groups, double bytes) {
    const double local = groups.on_a_machine(ranks_);
    const double of_all_groups = bytes * ranks_ / local;
    const bool crosses = local < groups.size;
    if (route_ == Route::rings && crosses) {
      const double each_link = of_all_groups * (1 - 1.0 / groups.size);
      total.inside += each_link * (local - 1);
      total.between += each_link;
    } else {
      total.inside += of_all_groups * (local - 1);
      total.between += of_all_groups * (1 - local / groups.size);
    }
  }

  /// Of the gradients in a reduce-scatter. See Note [Sums of 16-bit gradients].
  double gradient_bytes(Groups groups, Dtype own, const PrecisionSettings& precision) const {
    const int local = groups.on_a_machine(ranks_);
    const bool travels_as_it_is =
        local == groups.size ||
        (local == 1 && (route_ == Route::relays || precision.communication));
    return travels_as_it_is ? element_bytes(precision.communication.value_or(own)) : 4;
  }

  Traffic total;

 private:
  int ranks_;
  Route route_;
};

}  // namespace

Traffic estimate_traffic(const Settings& settings, int64_t parameters, int ranks,
                         int ranks_per_machine, Route route) {
  const ZeroSettings& zero = settings.zero;
  const PrecisionSettings& precision = settings.precision;
  const auto count = static_cast<double>(parameters);
  const auto micro_batches = static_cast<double>(settings.batch.accumulation);
  const Groups shards{zero.shard_size.value_or(ranks)};
  const double weights = count * element_bytes(precision.weights);
  TrafficCount traffic(ranks_per_machine, route);

  const bool holds_gradients =
      zero.stage < 2 && micro_batches > 1 && settings.batch.managed_accumulation;
  const Dtype gradients = holds_gradients ? precision.accumulation : precision.weights;
  traffic.add(shards, count * traffic.gradient_bytes(shards, gradients, precision) *
                          (holds_gradients ? 1 : micro_batches));
  // An all-reduce is a reduce-scatter and an all-gather.
  traffic.add({ranks / shards.size, shards.size}, 2 * 4 * count / shards.size);
  if (zero.stage == 3) {
    traffic.add(shards, weights * micro_batches);
    traffic.add({zero.secondary_shard_size.value_or(shards.size)}, weights * micro_batches);
  } else {
    traffic.add(shards, zero.stage == 0 ? count * element_bytes(precision.accumulation) : weights);
  }
  return traffic.total;
}

}  // namespace tessera::config
