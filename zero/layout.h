#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/rules.h"
#include "offload/range.h"

// How parameters are packed into units. It is the same on every rank.
//
// Note [Flat groups]
// cuDNN runs an RNN from one buffer in a layout of its own, which LibTorch looks for in the storage
// of the first weight; failing that, it warns and makes a copy in every forward. So such weights
// form a unit in that layout, and the first one's storage spans all of it.
namespace tessera::zero {

using offload::Range;

/// Every shard, and every parameter outside a flat group, starts at a multiple of this many
/// elements.
inline constexpr int64_t kAlignment = 16;
static_assert(kAlignment % kernels::kBlockNumel == 0, "no shard may cut a block of 8-bit moments");

/// A place in a buffer whose layout is given. See Note [Flat groups].
struct FlatPlace {
  std::string group;
  int64_t group_numel = 0;
  int64_t offset = 0;
};

struct LayoutItem {
  std::string name;  ///< Dots separate the modules on its path.
  int64_t numel = 0;
  int family = 0;  ///< Items share a unit only within a family.
  /// The module that forms its unit, if the user chose one.
  std::optional<std::string> unit = {};
  std::optional<FlatPlace> flat = {};  ///< It overrides the family and the unit.
};

struct UnitLayout {
  std::string name;
  std::vector<size_t> items = {};
  std::vector<Range> ranges = {};  ///< Of each item.
  int64_t numel = 0;               ///< With padding, so that the shards are equal.
};

/// Packs `items`, given in the order of the module tree, into units of at most `unit_numel`
/// elements. A module that fits is never split, and a larger tensor is a unit by itself.
std::vector<UnitLayout> lay_out(std::span<const LayoutItem> items, int64_t unit_numel, int ranks);

}  // namespace tessera::zero
