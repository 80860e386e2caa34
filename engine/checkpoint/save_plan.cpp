#include "engine/checkpoint/save_plan.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "zero/unit.h"

namespace tessera::checkpoints {
namespace {

at::Tensor on_the_host(offload::Array& array, Range part) {
  return array.rests_on(at::kCPU) ? array[part] : zero::read_copy(array, part, at::kCPU);
}

}  // namespace

void SavePlan::add_whole(std::string name, const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().contiguous().view(-1);
  entries.push_back({std::move(name),
                     {tensor.sizes().vec()},
                     {0, flat.numel()},
                     flat.scalar_type(),
                     [flat](Range part) { return flat.slice(0, part.begin, part.end).cpu(); }});
}

void SavePlan::add_shard(const std::string& name, const zero::Parameter& parameter,
                         at::ScalarType dtype, const std::function<at::Tensor(Range)>& read) {
  sharded.append(name).push_back('\n');
  if (parameter.unit->plan().is_replica) return;
  const int rank = parameter.unit->plan().rank;
  const int64_t first = parameter.range.begin;
  const Range mine =
      parameter.range.empty() ? parameter.range : parameter.range & parameter.unit->shard(rank);
  // Rank 0 lists a tensor without elements.
  if (mine.empty() && !(parameter.range.empty() && rank == 0)) return;
  entries.push_back({name,
                     Shape::of(parameter.sizes, parameter.strides),
                     {mine.begin - first, mine.end - first},
                     dtype,
                     [read, first](Range part) {
                       return read({part.begin + first, part.end + first});
                     }});
}

void SavePlan::add_shard(const std::string& name, const zero::Parameter& parameter,
                         offload::Array& array) {
  add_shard(name, parameter, array.dtype(),
            [&array](Range part) { return on_the_host(array, part); });
}

void SavePlan::add_state(const std::string& name, const zero::Parameter& parameter,
                         zero::StateArray& state) {
  const size_t before = entries.size();
  add_shard(name, parameter, state.values);
  if (!state.exponents || entries.size() == before) return;
  const int64_t first = parameter.range.begin / kernels::kBlockNumel;
  entries.push_back({kExponents + name,
                     {{kernels::blocks_of(parameter.range.size())}},
                     zero::StateArray::blocks_of(entries.back().range),
                     at::kByte,
                     [&array = state.exponents, first](Range part) {
                       return on_the_host(array, {part.begin + first, part.end + first});
                     }});
}

int64_t SavePlan::bytes() const {
  int64_t total = 0;
  for (const Entry& entry : entries) total += entry.range.size() * entry.element_bytes();
  return total;
}

void SavePlan::detach() {
  for (Entry& entry : entries) {
    const auto cut = [copy = at::empty({entry.range.size()}, entry.dtype),
                      first = entry.range.begin](Range part) {
      return copy.narrow(0, part.begin - first, part.size());
    };
    for (const Range& chunk : entry.chunks()) cut(chunk).copy_(entry.read(chunk));
    entry.read = cut;
  }
}

}  // namespace tessera::checkpoints
