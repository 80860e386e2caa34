#include "zero/tiers.h"

#include <gtest/gtest.h>

#include <string>

namespace tessera::zero {
namespace {

/// A letter for the weights, the gradients and the state of each of three equal units.
std::string chosen(Room room, bool accumulates = false, UnitBytes unit = {2, 4, 12}) {
  std::string text;
  for (const auto& tiers : choose_tiers(std::vector(3, unit), room, accumulates)) {
    if (!text.empty()) text += ' ';
    for (const MemoryTier tier : {tiers.weights, tiers.gradients, tiers.state}) {
      text += "dhn"[static_cast<size_t>(tier)];
    }
  }
  return text;
}

TEST(Tiers, GiveTheDeviceWeightsAndThenTheFirstUnitsState) {
  EXPECT_EQ(chosen({.device = -5}), "hhh hhh hhh");
  EXPECT_EQ(chosen({.device = 5}), "dhh dhh hhh");
  EXPECT_EQ(chosen({.device = 21}), "dhh dhh dhh");
  EXPECT_EQ(chosen({.device = 22}), "ddd dhh dhh");
  EXPECT_EQ(chosen({.device = 54}), "ddd ddd ddd");
}

TEST(Tiers, PutGradientsBeforeStateIfAWindowAccumulates) {
  EXPECT_EQ(chosen({.device = 22}, true), "ddh ddh ddh");
  EXPECT_EQ(chosen({.device = 30}, true), "ddd ddh ddh");
}

TEST(Tiers, SpillStateToNvmeFirstAndWeightsLast) {
  EXPECT_EQ(chosen({.host = 30, .has_nvme = true}), "hhh hhn hhn");
  EXPECT_EQ(chosen({.host = 10, .has_nvme = true}), "hhn hnn hnn");
  EXPECT_EQ(chosen({.device = 2, .host = 2, .has_nvme = true}), "dnn hnn nnn");
}

TEST(Tiers, LeaveOnTheDeviceWhatTakesNoRoom) {
  EXPECT_EQ(chosen({.device = -5}, false, {0, 4, 12}), "dhh dhh dhh");
  EXPECT_EQ(chosen({.device = 16}, false, {0, 4, 12}), "ddd dhh dhh");
}

}  // namespace
}  // namespace tessera::zero
