#include "zero/tiers.h"

#include <algorithm>

namespace tessera::zero {
namespace {

bool take_room(int64_t& room, int64_t bytes) {
  if (bytes > std::max<int64_t>(room, 0)) return false;
  room -= bytes;
  return true;
}

}  // namespace

std::vector<ByPart<MemoryTier>> choose_tiers(std::span<const UnitBytes> units, Room room,
                                             bool accumulates) {
  using enum MemoryTier;
  std::vector<ByPart<MemoryTier>> tiers(units.size(), {host, host, host});
  const auto each_unit = [&](const auto& visit) {
    for (size_t i = 0; i < units.size(); ++i) visit(units[i], tiers[i]);
  };
  each_unit([&](const UnitBytes& bytes, auto& tier) {
    if (take_room(room.device, bytes.weights)) tier.weights = device;
  });
  each_unit([&](const UnitBytes& bytes, auto& tier) {
    if (accumulates && take_room(room.device, bytes.gradients)) tier.gradients = device;
  });
  each_unit([&](const UnitBytes& bytes, auto& tier) {
    const int64_t needed = bytes.state + (tier.gradients == device ? 0 : bytes.gradients);
    if (tier.weights == device && take_room(room.device, needed)) tier = {device, device, device};
  });
  if (!room.has_nvme) return tiers;
  const auto spill = [&](int64_t UnitBytes::*part, MemoryTier ByPart<MemoryTier>::*place) {
    each_unit([&](const UnitBytes& bytes, auto& tier) {
      if (tier.*place == host && !take_room(room.host, bytes.*part)) tier.*place = nvme;
    });
  };
  spill(&UnitBytes::weights, &ByPart<MemoryTier>::weights);
  spill(&UnitBytes::gradients, &ByPart<MemoryTier>::gradients);
  spill(&UnitBytes::state, &ByPart<MemoryTier>::state);
  return tiers;
}

UnitBytes bytes_on(MemoryTier tier, std::span<const UnitBytes> units,
                   std::span<const ByPart<MemoryTier>> tiers) {
  UnitBytes sum;
  for (size_t i = 0; i < units.size(); ++i) {
    if (tiers[i].weights == tier) sum.weights += units[i].weights;
    if (tiers[i].gradients == tier) sum.gradients += units[i].gradients;
    if (tiers[i].state == tier) sum.state += units[i].state;
  }
  return sum;
}

}  // namespace tessera::zero
