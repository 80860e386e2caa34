#include "zero/gradient_norms.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "offload/host_copy.h"
#include "zero/chunks.h"

namespace tessera::zero {
namespace {

std::vector<PartialSquares> squares_of(Shards& shards, const std::vector<bool>& wanted) {
  const offload::OffloadOptions& options = shards.context().options();
  const auto is_wanted = [&](const Parameter* each) { return wanted[each->index]; };
  std::vector<PartialSquares> squares;
  std::vector<Chunk> chunks;
  for (Unit& unit : shards.units()) {
    if (unit.plan().is_replica || std::ranges::none_of(unit.parameters, is_wanted)) continue;
    if (const auto* taken = unit.gradient_shard().squares()) {
      squares.insert(squares.end(), taken->begin(), taken->end());
      continue;
    }
    const Range shard = unit.shard(unit.plan().rank);
    const int64_t limit = unit.placement().gradients.file ? options.chunk_numel : shard.size();
    std::ranges::move(cut_into_chunks(unit, shard, limit, is_wanted), std::back_inserter(chunks));
  }
  ReadAhead<offload::Lease> reading(std::move(chunks), [](const Chunk& chunk) {
    return chunk.unit->gradients().lease(chunk.range, offload::Access::read,
                                         chunk.unit->placement().gradients.device);
  });
  while (reading.peek() != nullptr) {
    auto [chunk, lease] = reading.next();
    squares.push_back(
        PartialSquares::of(chunk.parameters, chunk.range, lease[chunk.range], 1, options.threads));
    lease.finish();
  }
  return squares;
}

}  // namespace

std::function<std::vector<double>()> squared_norms(Shards& shards,
                                                   const std::vector<bool>& wanted) {
  const std::vector<PartialSquares> squares = squares_of(shards, wanted);
  std::vector<at::Tensor> on_device;
  for (const PartialSquares& each : squares) {
    if (!each.sums.is_cpu()) on_device.push_back(each.sums);
  }
  std::optional<offload::HostCopy> copy;
  if (!on_device.empty()) copy.emplace(at::cat(on_device));
  return [squares, copy, wanted] {
    std::vector<double> totals(wanted.size());
    const double* copied = copy ? copy->get().const_data_ptr<double>() : nullptr;
    for (const PartialSquares& each : squares) {
      const double* sum = each.sums.is_cpu()
                              ? each.sums.const_data_ptr<double>()
                              : std::exchange(copied, copied + each.parameters.size());
      for (const size_t index : each.parameters) {
        totals[index] += wanted[index] ? each.factor * *sum : 0;
        ++sum;
      }
    }
    return totals;
  };
}

}  // namespace tessera::zero
