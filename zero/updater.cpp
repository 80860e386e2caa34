#include "zero/updater.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <deque>

#include "offload/compute.h"

namespace tessera::zero {
namespace {

using offload::Access;
using offload::Lease;

/// Chunks that are read ahead of the one being worked on.
constexpr size_t kReadAhead = 1;

struct Chunk {
  Unit* unit = nullptr;
  Range range;
  std::vector<const Parameter*> parameters = {};  ///< The chosen ones that reach into it.
  bool ends_unit = false;
};

/// Cuts `range(unit)` of each unit that has a chosen parameter. The last chunk of a unit is there
/// even if it has none, since other ranks have.
template <class Chosen, class RangeOf>
std::vector<Chunk> chunks_of(Shards& shards, const Chosen& chosen, const RangeOf& range) {
  std::vector<Chunk> chunks;
  for (Unit& unit : shards.units()) {
    if (std::ranges::none_of(unit.parameters, chosen)) continue;
    const UnitPlan& plan = unit.plan();
    const bool in_place = !plan.state.file && unit.weights().rests_on(plan.state.device);
    const Range all = range(unit);
    for (const Range& part :
         all.chunks(in_place ? all.size() : shards.context().options().chunk_numel)) {
      Chunk chunk{.unit = &unit, .range = part, .ends_unit = part.end == all.end};
      for (const Parameter* each : unit.parameters) {
        if (chosen(each) && !(each->range & part).empty()) chunk.parameters.push_back(each);
      }
      if (!chunk.parameters.empty() || chunk.ends_unit) chunks.push_back(std::move(chunk));
    }
  }
  return chunks;
}

/// Calls `work(chunk, open(chunk))` for each chunk, opening later ones early.
template <class Open, class Work>
void stream(const std::vector<Chunk>& chunks, const Open& open, const Work& work) {
  std::deque<decltype(open(chunks.front()))> opened;
  size_t next = 0;
  for (const Chunk& chunk : chunks) {
    while (next < chunks.size() && opened.size() <= kReadAhead) {
      opened.push_back(open(chunks[next++]));
    }
    work(chunk, opened.front());
    opened.pop_front();
  }
}

struct Leases {
  Lease gradients;
  Lease weights;
  Lease masters;
  std::array<Lease, kernels::kStateSlots> state;
};

using Assignments = std::span<const std::optional<Assignment>>;

Leases open_for_update(const Chunk& chunk, Assignments assignments) {
  Leases leases;
  if (chunk.parameters.empty()) return leases;
  Unit& unit = *chunk.unit;
  const at::Device device = unit.plan().state.device;
  leases.gradients = unit.gradients().lease(chunk.range, Access::read, device);
  leases.weights = unit.weights().lease(chunk.range, Access::modify, device);
  if (unit.needs_masters()) {
    leases.masters = unit.masters().lease(chunk.range, Access::modify, device);
  }
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    const auto keeps_it = [&](const Parameter* each) {
      return kernels::state_spec(assignments[each->index]->rule).uses(slot);
    };
    if (std::ranges::none_of(chunk.parameters, keeps_it)) continue;
    leases.state[slot] = unit.state(slot).lease(chunk.range, Access::modify, device);
  }
  return leases;
}

void update_chunk(const Chunk& chunk, Leases& leases, Assignments assignments,
                  const offload::OffloadOptions& options) {
  const bool mixed = chunk.unit->needs_masters();
  std::vector<offload::TensorUpdate> jobs;
  for (const Parameter* parameter : chunk.parameters) {
    const Range part = parameter->range & chunk.range;
    const Assignment& assignment = *assignments[parameter->index];
    jobs.push_back({.rule = assignment.rule,
                    .step = std::max<int64_t>(parameter->steps, 1),
                    .gradient = leases.gradients[part],
                    .gradient_scale = assignment.gradient_scale,
                    .master = mixed ? leases.masters[part] : leases.weights[part],
                    .state = {leases.state[0][part], leases.state[1][part], leases.state[2][part]},
                    .weights = mixed ? leases.weights[part] : at::Tensor(),
                    .adopt_edits = mixed});
  }
  timed(options.spans, offload::Lane::compute, "update", chunk.unit->name(), 0,
        [&] { offload::update(jobs, options.threads); });
  for (Lease* lease : {&leases.weights, &leases.gradients, &leases.masters}) lease->finish();
  for (Lease& lease : leases.state) lease.finish();
}

}  // namespace

std::vector<double> squared_norms(Shards& shards, const std::vector<bool>& wanted) {
  std::vector<Chunk> chunks = chunks_of(
      shards, [&](const Parameter* each) { return wanted[each->index]; },
      [&](const Unit& unit) { return unit.shard(shards.ranks().rank()); });
  std::erase_if(chunks, [](const Chunk& chunk) { return chunk.parameters.empty(); });
  const auto open = [](const Chunk& chunk) {
    return chunk.unit->gradients().lease(chunk.range, Access::read,
                                         chunk.unit->plan().gradients.device);
  };
  // The sums stay where they were computed until all are issued, so the host waits only once.
  std::array<std::vector<at::Tensor>, 2> sums;
  std::array<std::vector<size_t>, 2> owners;
  stream(chunks, open, [&](const Chunk& chunk, Lease& lease) {
    const size_t side = chunk.unit->plan().gradients.device.is_cpu() ? 0 : 1;
    std::vector<at::Tensor> parts;
    for (const Parameter* parameter : chunk.parameters) {
      parts.push_back(lease[parameter->range & chunk.range]);
      owners[side].push_back(parameter->index);
    }
    sums[side].push_back(offload::sum_squares(parts, shards.context().options().threads));
    lease.finish();
  });
  std::vector<double> result(wanted.size());
  for (size_t side = 0; side < sums.size(); ++side) {
    if (sums[side].empty()) continue;
    const at::Tensor all = at::cat(sums[side]).cpu();
    const auto* values = all.const_data_ptr<double>();
    for (size_t i = 0; i < owners[side].size(); ++i) result[owners[side][i]] += values[i];
  }
  return result;
}

void update(Shards& shards, Assignments assignments) {
  for (Parameter& parameter : shards.parameters()) {
    const std::optional<Assignment>& assignment = assignments[parameter.index];
    if (!assignment) continue;
    // SGD's momentum starts from the first gradient that it sees.
    const auto* sgd = std::get_if<kernels::Sgd>(&assignment->rule);
    if (sgd == nullptr || sgd->momentum != 0) ++parameter.steps;
  }
  const std::vector<Chunk> chunks = chunks_of(
      shards, [&](const Parameter* each) { return assignments[each->index].has_value(); },
      [](const Unit& unit) { return unit.owned(); });
  stream(
      chunks, [&](const Chunk& chunk) { return open_for_update(chunk, assignments); },
      [&](const Chunk& chunk, Leases& leases) {
        update_chunk(chunk, leases, assignments, shards.context().options());
        if (chunk.ends_unit) shards.all_gather_weights(*chunk.unit);
      });
  shards.context().finish();
}

}  // namespace tessera::zero
