#include "engine/config/shard_sizes.h"

#include <string>
#include <vector>

namespace tessera::config {
namespace {

/// The size at `at`, unless it is refused or leaves the `ranks` whole.
std::optional<int> size_of_groups(const Cursor& at, int ranks, const std::string& whose,
                                  Findings& findings) {
  if (at.integer() == ranks) return std::nullopt;
  std::vector<std::string> divisors;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size != 0) continue;
    if (size == at.integer()) return size;
    divisors.push_back(std::to_string(size));
  }
  findings.error(at, brief(at.node()) + " does not divide the " + std::to_string(ranks) + " ranks" +
                         whose + "; choose from " + join(divisors, ", "));
  return std::nullopt;
}

}  // namespace

void read_shard_sizes(const Cursor& root, const ResolveOptions& options, ZeroSettings& zero,
                      Findings& findings) {
  const Cursor own = root["tessera"]["shard_size"];
  const Cursor mics = root["zero_optimization"]["mics_shard_size"];
  const Cursor hpz = root["zero_optimization"]["zero_hpz_partition_size"];
  if (own.present() && mics.integer() > 0 && !same(own.node(), mics.node())) {
    findings.error(mics, "differs from " + own.path() + "; remove one of them");
  }
  const Cursor size = own.present() ? own : mics;
  const bool by_machine = size.node().to_text() == "node";
  const bool has_groups = by_machine || size.integer() > 0;
  if (has_groups && zero.stage == 0) findings.idle(size);
  if (hpz.integer() > 1 && zero.stage < 3) findings.idle(hpz);
  if (zero.stage == 0 || !options.knows_ranks) return;

  const int ranks = options.world_size;
  if (by_machine) {
    zero.shards_by_machine = true;
    if (options.ranks_per_machine.value_or(ranks) < ranks)
      zero.shard_size = options.ranks_per_machine;
  } else if (has_groups) {
    zero.shard_size = size_of_groups(size, ranks, "", findings);
  }
  if (zero.stage < 3 || hpz.integer() <= 1) return;
  // As many as a shard group has, or more, would be a copy of the first shard.
  if (const int most = zero.shard_size.value_or(ranks); hpz.integer() < most) {
    zero.secondary_shard_size =
        size_of_groups(hpz, most, zero.shard_size ? " of a shard group" : "", findings);
  } else {
    findings.idle(hpz);
  }
}

}  // namespace tessera::config
