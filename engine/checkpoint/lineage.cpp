#include "engine/checkpoint/lineage.h"

#include <algorithm>
#include <array>
#include <random>

#include "engine/checkpoint/format.h"

namespace tessera::checkpoints {

std::string random_name() {
  std::random_device device;
  const std::array bits{device(), device(), device(), device()};
  return checksum(std::as_bytes(std::span(bits)));
}

int64_t Lineage::number() const { return saves.contains(writer) ? saves.at(writer) : 0; }

bool Lineage::covers(const Lineage& checkpoint) const {
  const auto found = saves.find(checkpoint.writer);
  return found != saves.end() && found->second >= checkpoint.number();
}

void Lineage::adopt(const Lineage& checkpoint) {
  for (const auto& [name, count] : checkpoint.saves) saves[name] = std::max(saves[name], count);
}

void Lineage::resume(const Lineage& inherited) {
  std::erase_if(saves, [&](const auto& each) { return each.first != writer; });
  adopt(inherited);
}

}  // namespace tessera::checkpoints
