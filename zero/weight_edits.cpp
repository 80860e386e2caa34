#include "zero/weight_edits.h"

#include <ATen/ops/cat.h>

#include <vector>

#include "offload/compute.h"
#include "offload/host_copy.h"

namespace tessera::zero {

bool updates_across_the_bus(Unit& unit) {
  const UnitPlacement& placement = unit.placement();
  return unit.needs_masters() && !unit.has_compact_masters() && placement.state.device.is_cpu() &&
         !placement.weights.device.is_cpu();
}

void note_updated_weights(Unit& unit, int threads) {
  const at::Tensor weights = unit.weights()[unit.owned()];
  unit.updated_checksum = offload::checksum({&weights, 1}, threads);
}

std::function<void()> look_for_edits(Shards& shards) {
  std::vector<Unit*> units;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> checksums;
  for (Unit& unit : shards.units()) {
    if (!unit.updated_checksum.defined()) continue;
    units.push_back(&unit);
    weights.push_back(unit.weights()[unit.owned()]);
    checksums.push_back(unit.updated_checksum);
  }
  if (units.empty()) return [] {};
  checksums.push_back(offload::checksum(weights, shards.context().options().threads));
  return [units, copy = offload::HostCopy(at::cat(checksums))] {
    const auto* then = copy.get().const_data_ptr<int32_t>();
    const auto* now = then + units.size();
    for (size_t i = 0; i < units.size(); ++i) {
      if (now[i] != then[i]) units[i]->updated_checksum.reset();
    }
  };
}

}  // namespace tessera::zero
