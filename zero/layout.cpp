#include "zero/layout.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace tessera::zero {
namespace {

/// Items that stay together.
struct Block {
  std::string name;
  std::vector<size_t> items = {};
  int64_t numel = 0;
  bool alone = false;
};

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

/// "a.b.weight" gives "", "a" and "a.b".
std::vector<std::string_view> modules_above(std::string_view name) {
  std::vector<std::string_view> modules{""};
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    modules.push_back(name.substr(0, dot));
  }
  return modules;
}

std::vector<Block> blocks_of(std::span<const LayoutItem> items, int family, int64_t unit_numel) {
  std::map<std::string_view, int64_t> module_numel;
  for (const LayoutItem& item : items) {
    if (item.family != family || item.flat) continue;
    // A module around a chosen unit cannot be a block.
    const int64_t numel = item.unit ? unit_numel + 1 : item.numel;
    for (const std::string_view module : modules_above(item.name)) module_numel[module] += numel;
  }
  std::vector<Block> blocks;
  for (size_t i = 0; i < items.size(); ++i) {
    const LayoutItem& item = items[i];
    if (item.family != family || item.flat) continue;
    const std::vector<std::string_view> modules = modules_above(item.name);
    const auto fitting = std::ranges::find_if(
        modules, [&](std::string_view module) { return module_numel[module] <= unit_numel; });
    const std::string name =
        item.unit.value_or(fitting != modules.end() ? std::string(*fitting) : item.name);
    if (blocks.empty() || blocks.back().name != name) {
      blocks.push_back({.name = name, .alone = item.unit.has_value()});
    }
    blocks.back().items.push_back(i);
    blocks.back().numel += item.numel;
  }
  return blocks;
}

UnitLayout unit_of(std::span<const Block> blocks, std::span<const LayoutItem> items, int ranks) {
  UnitLayout unit{.name = blocks.front().name.empty() ? "model" : blocks.front().name};
  if (blocks.size() > 1) unit.name += " .. " + blocks.back().name;
  for (const Block& block : blocks) {
    for (const size_t item : block.items) {
      unit.items.push_back(item);
      unit.ranges.push_back({unit.numel, unit.numel + items[item].numel});
      unit.numel = round_up(unit.ranges.back().end, kAlignment);
    }
  }
  unit.numel = round_up(std::max<int64_t>(unit.numel, 1), kAlignment * ranks);
  return unit;
}

std::vector<UnitLayout> flat_units(std::span<const LayoutItem> items, int ranks) {
  std::vector<UnitLayout> units;
  std::map<std::string_view, size_t> positions;
  for (size_t i = 0; i < items.size(); ++i) {
    const std::optional<FlatPlace>& place = items[i].flat;
    if (!place) continue;
    const auto [position, fresh] = positions.emplace(place->group, units.size());
    if (fresh) {
      units.push_back(
          {.name = place->group, .numel = round_up(place->group_numel, kAlignment * ranks)});
    }
    UnitLayout& unit = units[position->second];
    unit.items.push_back(i);
    unit.ranges.push_back({place->offset, place->offset + items[i].numel});
  }
  return units;
}

}  // namespace

std::vector<UnitLayout> lay_out(std::span<const LayoutItem> items, int64_t unit_numel, int ranks) {
  std::vector<int> families;
  for (const LayoutItem& item : items) {
    if (std::ranges::count(families, item.family) == 0) families.push_back(item.family);
  }
  std::vector<UnitLayout> units = flat_units(items, ranks);
  for (const int family : families) {
    const std::vector<Block> blocks = blocks_of(items, family, unit_numel);
    for (auto first = blocks.begin(); first != blocks.end();) {
      auto last = std::next(first);
      for (int64_t numel = first->numel; last != blocks.end(); ++last) {
        numel += last->numel;
        if (first->alone || last->alone || numel > unit_numel) break;
      }
      units.push_back(unit_of({first, last}, items, ranks));
      first = last;
    }
  }
  std::ranges::sort(units, {}, [](const UnitLayout& unit) { return unit.items.front(); });
  return units;
}

}  // namespace tessera::zero
