#include "zero/update_pass.h"

#include <algorithm>
#include <utility>

#include "offload/compute.h"
#include "zero/weight_edits.h"

namespace tessera::zero {

using offload::Access;

UpdatePass::UpdatePass(Shards& shards, std::span<Unit* const> units, Assignments assignments,
                       offload::Lane lane)
    : options_(shards.context().options()),
      lane_(lane),
      jobs_(plan(units, assignments, options_.chunk_numel), &open) {}

std::vector<UpdatePass::Job> UpdatePass::plan(std::span<Unit* const> units, Assignments assignments,
                                              int64_t chunk_numel) {
  const auto is_assigned = [&](const Parameter* each) {
    return assignments[each->index].has_value();
  };
  std::vector<Job> jobs;
  for (Unit* unit : units) {
    const UnitPlacement& placement = unit->placement();
    const bool in_place = !placement.state.file && placement.weights == placement.state &&
                          placement.gradients == placement.state;
    // ATen updates fp64, with several temporaries.
    const int64_t limit =
        in_place && unit->full_precision() != at::kDouble ? unit->owned().size() : chunk_numel;
    const bool unedited = unit->updated_checksum.defined();
    for (Parameter* each : unit->parameters) each->master_is_current &= unedited;
    for (const Chunk& chunk : cut_into_chunks(*unit, unit->owned(), limit, is_assigned)) {
      jobs.push_back(job_for(chunk, assignments));
    }
    for (Parameter* each : unit->parameters) each->master_is_current |= is_assigned(each);
  }
  return jobs;
}

UpdatePass::Job UpdatePass::job_for(const Chunk& chunk, Assignments assignments) {
  Unit& unit = *chunk.unit;
  Job job{.unit = &unit, .range = chunk.range};
  for (const Parameter* each : chunk.parameters) {
    Assignment assignment = *assignments[each->index];
    const Range part = each->range & chunk.range;
    assignment.random = assignment.random.from(part.begin - each->range.begin);
    job.segments.push_back({part, assignment, std::max<int64_t>(each->steps, 1)});
    for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
      job.slots.at(slot) |= kernels::state_spec(assignment.rule).uses(slot);
    }
  }
  job.reads_weights = std::ranges::any_of(unit.parameters, [&](const Parameter* each) {
    return !each->master_is_current && !(each->range & chunk.range).empty();
  });
  // A full disk or device then fails the step that finds it.
  unit.gradient_shard().source();
  if (unit.needs_masters()) unit.masters();
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (job.slots.at(slot)) unit.state(slot);
  }
  return job;
}

UpdatePass::Leases UpdatePass::open(const Job& job) {
  Unit& unit = *job.unit;
  const at::Device device = unit.placement().state.device;
  const GradientShard::Source gradients = unit.gradient_shard().source();
  Leases leases;
  leases.gradients = gradients.values.lease(job.range, Access::read, device);
  leases.gradient_weight = gradients.weight;
  leases.weights = unit.weights().lease(
      job.range, job.reads_weights ? Access::modify : Access::overwrite, device);
  if (unit.needs_masters()) {
    leases.masters = unit.masters().lease(job.range, Access::modify, device);
  }
  for (int slot = 0; slot < kernels::kStateSlots; ++slot) {
    if (!job.slots.at(slot)) continue;
    StateArray& state = unit.state(slot);
    leases.state.at(slot) = state.values.lease(job.range, Access::modify, device);
    if (!state.exponents) continue;
    leases.exponents.at(slot) =
        state.exponents.lease(StateArray::blocks_of(job.range), Access::modify, device);
  }
  return leases;
}

void UpdatePass::update(Unit& unit) {
  while (jobs_.peek() != nullptr && jobs_.peek()->unit == &unit) {
    auto [job, leases] = jobs_.next();
    run(job, leases);
  }
  const at::Device home = unit.placement().weights.device;
  if (home.is_cpu()) return;
  for (const offload::Event& upload : unit.weights().pending(unit.owned(), Access::read)) {
    upload.join(home);
  }
  if (updates_across_the_bus(unit)) note_updated_weights(unit, options_.threads);
}

offload::TensorUpdate UpdatePass::update_of(const Job& job, const Segment& segment,
                                            Leases& leases) {
  const auto& [part, assignment, step] = segment;
  const Range blocks = StateArray::blocks_of(part);
  offload::TensorUpdate update{
      .rule = assignment.rule,
      .step = step,
      .gradient = leases.gradients[part],
      .gradient_weight = leases.gradient_weight,
      .gradient_scale = assignment.gradient_scale,
      .state = {leases.state[0][part], leases.state[1][part], leases.state[2][part]},
      .weights = leases.weights[part],
      .moment_bits = job.unit->plan().format.moment_bits,
      .exponents = {leases.exponents[0][blocks], leases.exponents[1][blocks]},
      .random = assignment.random};
  if (job.unit->has_compact_masters()) {
    update.corrections = leases.masters[part];
  } else if (job.unit->needs_masters()) {
    update.master = leases.masters[part];
    update.adopt_edits = job.reads_weights;
  } else {
    std::swap(update.master, update.weights);
  }
  return update;
}

void UpdatePass::run(const Job& job, Leases& leases) const {
  std::vector<offload::TensorUpdate> updates;
  updates.reserve(job.segments.size());
  for (const Segment& segment : job.segments) updates.push_back(update_of(job, segment, leases));
  timed(options_.spans, lane_, "update", job.unit->name(), 0,
        [&] { offload::update(updates, options_.threads); });
  if (!job.reads_weights) round_the_rest(job, leases);
  for (offload::Lease* lease : {&leases.weights, &leases.gradients, &leases.masters}) {
    lease->finish();
  }
  for (offload::Lease& lease : leases.state) lease.finish();
  for (offload::Lease& lease : leases.exponents) lease.finish();
}

// The whole chunk is uploaded: padding too, and parameters that have had no gradient this time.
void UpdatePass::round_the_rest(const Job& job, Leases& leases) const {
  std::vector<Range> updated{{job.range.end, job.range.end}};
  for (const Segment& segment : job.segments) updated.push_back(segment.range);
  std::ranges::sort(updated, {}, &Range::begin);
  std::vector<offload::TensorSum> casts;
  int64_t reached = job.range.begin;
  for (const Range& next : updated) {
    const Range gap{std::exchange(reached, next.end), next.begin};
    if (!gap.empty()) casts.push_back({leases.weights[gap], {{leases.masters[gap]}}});
  }
  offload::weighted_sum(casts, options_.threads);
}

}  // namespace tessera::zero
