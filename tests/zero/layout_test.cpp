#include "zero/layout.h"

#include <gmock/gmock.h>

#include <random>

#include "zero/comm/collective_order.h"

namespace tessera::zero {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> unit_names(const std::vector<LayoutItem>& items, int64_t unit_numel) {
  std::vector<std::string> names;
  for (const UnitLayout& unit : lay_out(items, unit_numel, 2)) names.push_back(unit.name);
  return names;
}

TEST(Layout, KeepsModulesThatFitTogether) {
  const std::vector<LayoutItem> items = {{"embed.weight", 500}, {"h.0.a.weight", 60},
                                         {"h.0.b.weight", 30},  {"h.1.a.weight", 60},
                                         {"h.1.b.weight", 30},  {"norm.weight", 5}};
  EXPECT_THAT(unit_names(items, 1000), ElementsAre("model"));
  EXPECT_THAT(unit_names(items, 160), ElementsAre("embed.weight", "h.0", "h.1 .. norm"));
}

TEST(Layout, OfAnyModelCoversEachItemOnceAlignedAndWithinTheLimit) {
  std::mt19937 random(7);
  for (int draw = 0; draw < 500; ++draw) {
    std::vector<LayoutItem> items;
    for (unsigned i = 0, count = random() % 40; i < count; ++i) {
      items.push_back({c10::str("m", i / 9, ".m", i / 3, ".w", i),
                       static_cast<int64_t>(random() % 300), static_cast<int>(random() % 2)});
    }
    const auto limit = static_cast<int64_t>(1 + random() % 900);
    const auto ranks = static_cast<int>(1 + random() % 7);
    std::vector<int> seen(items.size());
    for (const UnitLayout& unit : lay_out(items, limit, ranks)) {
      int64_t end = 0;
      int64_t numel = 0;
      for (size_t i = 0; i < unit.items.size(); ++i) {
        const LayoutItem& item = items[unit.items[i]];
        ++seen[unit.items[i]];
        EXPECT_EQ(item.family, items[unit.items[0]].family);
        EXPECT_EQ(unit.ranges[i].size(), item.numel);
        EXPECT_EQ(unit.ranges[i].begin % kAlignment, 0);
        EXPECT_GE(unit.ranges[i].begin, std::exchange(end, unit.ranges[i].end));
        numel += item.numel;
      }
      EXPECT_LE(end, unit.numel);
      EXPECT_EQ(unit.numel % (kAlignment * ranks), 0);
      EXPECT_TRUE(numel <= limit || unit.items.size() == 1);
    }
    EXPECT_THAT(seen, ::testing::Each(1));
  }
}

TEST(MergedSchedules, HoldEveryRanksNeedsInOrderAndAddNothingWhenTheyAgree) {
  std::mt19937 random(7);
  for (int draw = 0; draw < 500; ++draw) {
    std::vector<Schedule> needs(1 + random() % 4);
    for (Schedule& each : needs) {
      each.resize(random() % 12);
      for (TaskId& id : each) id = static_cast<TaskId>(random() % 6);
    }
    const Schedule merged = merge(needs);
    for (const Schedule& each : needs) {
      auto next = each.begin();
      for (const TaskId id : merged) next += next != each.end() && *next == id ? 1 : 0;
      EXPECT_EQ(next, each.end());
    }
    EXPECT_EQ(merge({needs[0], needs[0]}), needs[0]);
  }
}

}  // namespace
}  // namespace tessera::zero
