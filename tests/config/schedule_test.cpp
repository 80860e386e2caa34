// The rates of updates 1, 2, 3, ... For DeepSpeed's schedules they are worked out from its
// formulas, with the lag of its warm-ups; for torch's, they are what torch 2.11 prints.
#include <cmath>

#include "tests/config/support.h"

namespace tessera::config {
namespace {

using Values = std::vector<double>;

Schedule schedule(const std::string& type, const std::string& params) {
  const Settings all = settings("scheduler: {type: '" + type + "', params: {" + params + "}}");
  return std::get<Schedule>(all.optimizers.at(0).scheduler.value().algorithm);
}

/// `edit` is a rate that the user writes into the group for the second update.
void expect_rates(const Schedule& schedule, const Values& expected,
                  ScheduledGroup group = {.base = 1}, std::optional<double> edit = {}) {
  Values rates;
  group.current = group.base;
  for (int64_t applied = 0; rates.size() < expected.size(); ++applied) {
    group.current = applied == 1 && edit ? *edit : rate(schedule, applied, group);
    rates.push_back(group.current);
  }
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-12), expected));
}

TEST(WarmupLR, RepeatsItsFirstRateThenRisesAndStays) {
  const std::string common = "warmup_min_lr: 1, warmup_max_lr: 5, warmup_num_steps: 4";
  expect_rates(schedule("WarmupLR", common + ", warmup_type: 'linear'"), {1, 1, 2, 3, 4, 5, 5});
  expect_rates(schedule("WarmupLR", common), {1, 1, 3, 1 + 2 * std::log2(3), 5, 5, 5});
  expect_rates(schedule("WarmupLR", "warmup_num_steps: 1, warmup_type: 'linear'"), {0, 0, 0.5, 1});
}

// F48
TEST(Warmup, PeaksAtTheOptimizersRateWhenItNamesNone) {
  for (const std::string type : {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}) {
    const OptimizerConfig main =
        settings("optimizer: {type: 'Adam', params: {lr: 1e-5}}, scheduler: {type: '" + type +
                 "', params: {" + (type == "WarmupLR" ? "" : "total_num_steps: 2000") + "}}")
            .optimizers.at(0);
    const double base =
        std::get<kernels::Adam>(std::get<kernels::Rule>(main.optimizer->algorithm)).lr;
    double peak = 0;
    for (int applied = 0; applied < 3000; ++applied) {
      peak = std::max(peak,
                      rate(std::get<Schedule>(main.scheduler->algorithm), applied, {.base = base}));
    }
    EXPECT_DOUBLE_EQ(peak, 1e-5) << type;
  }
}

TEST(WarmupDecayLR, FallsToItsMinimumRatherThanZero) {
  const std::string common = "warmup_min_lr: 1, warmup_max_lr: 5, warmup_num_steps: 2, ";
  expect_rates(schedule("WarmupDecayLR", common + "total_num_steps: 6"),
               {1, 1, 5, 5, 4, 3, 2, 1, 1});
  expect_rates(schedule("WarmupDecayLR", common + "total_num_steps: 2"), {1, 1, 5, 1, 1});
}

TEST(WarmupCosineLR, StartsAtItsRatioAndStaysAtTheBottom) {
  expect_rates(schedule("WarmupCosineLR", R"(warmup_num_steps: 2, total_num_steps: 5,
                   warmup_type: "linear", warmup_min_ratio: 0.5, cos_min_ratio: 0.2)"),
               {5, 5, 7.5, 8, 4, 2, 2, 2}, {.base = 10});
  expect_rates(schedule("WarmupCosineLR", "warmup_num_steps: 2, total_num_steps: 3"),
               {0, 0, 1, 1e-4, 1e-4});
}

TEST(LRRangeTest, RisesFromTheFirstUpdate) {
  const std::string common =
      "lr_range_test_min_lr: 2, lr_range_test_step_size: 2, lr_range_test_step_rate: 3";
  expect_rates(schedule("LRRangeTest", common), {2, 5, 8, 11, 14});
  expect_rates(schedule("LRRangeTest", common + ", lr_range_test_staircase: true"),
               {2, 2, 8, 8, 14});
}

TEST(OneCycle, RisesFallsAndDecays) {
  const std::string common = "cycle_min_lr: 6, cycle_max_lr: 10, cycle_first_step_size: 4";
  expect_rates(schedule("OneCycle", common), {6, 7, 8, 9, 10, 9, 8, 7, 6, 6, 6});
  expect_rates(schedule("OneCycle", common + ", cycle_first_stair_count: 2"),
               {6, 6, 8, 8, 10, 8, 8, 6, 6, 6});
  expect_rates(schedule("OneCycle", common + R"(, cycle_second_step_size: 2, decay_step_size: 2,
                                                decay_lr_rate: 1)"),
               {6, 7, 8, 9, 10, 8, 6, 4, 3, 2.4});
}

TEST(OneCycle, MovesTheFirstBetaTheOtherWay) {
  const std::string common = "cycle_min_lr: 1, cycle_max_lr: 2, cycle_first_step_size: 2, ";
  const Schedule cycle = schedule("OneCycle", common + "decay_step_size: 1, decay_mom_rate: 0.01");
  int applied = 0;
  for (const double expected : {0.9, 0.85, 0.8, 0.85, 0.9, 0.909, 0.918}) {
    EXPECT_NEAR(momentum(cycle, applied++, 0).value(), expected, 1e-12);
  }
  EXPECT_FALSE(momentum(schedule("OneCycle", common + "cycle_momentum: false"), 1, 0));
  EXPECT_FALSE(momentum(schedule("WarmupLR", ""), 1, 0));
}

TEST(Schedules, LastBatchIterationSkipsAhead) {
  expect_rates(
      schedule("WarmupLR", "warmup_num_steps: 4, warmup_type: 'linear', last_batch_iteration: 2"),
      {0.5, 0.75, 1, 1});
}

TEST(Schedules, ListsGiveEachGroupItsValueAndMultipliersStillApply) {
  const Schedule listed =
      schedule("WarmupLR", "warmup_min_lr: 1, warmup_max_lr: [3, 5], warmup_num_steps: 2");
  EXPECT_EQ(listed.list_length, 2);
  expect_rates(listed, {1, 1, 3}, {.index = 0});
  expect_rates(listed, {0.5, 0.5, 2.5}, {.index = 1, .lr_mult = 0.5});
  expect_rates(listed, {1, 1, 5}, {.index = 2});
  EXPECT_FALSE(schedule("MultiStepLR", "milestones: [1, 2]").list_length);
}

TEST(Schedules, ScaleOnlyAPeakThatIsNamedForAllGroups) {
  const ScheduledGroup half{.base = 7, .ratio = 0.5};
  const std::string warmup = "warmup_min_lr: 1, warmup_num_steps: 2, warmup_max_lr: ";
  expect_rates(schedule("WarmupLR", warmup + "6"), {1, 1, 3}, half);
  expect_rates(schedule("WarmupLR", warmup + "[6]"), {1, 1, 6}, half);
  expect_rates(schedule("OneCycle", "cycle_min_lr: 1, cycle_max_lr: 6, cycle_first_step_size: 1"),
               {1, 3, 1}, half);
  expect_rates(schedule("LRRangeTest", "lr_range_test_min_lr: 2"), {2}, half);
}

TEST(TorchSchedules, MatchTorchAlsoAfterARateIsWrittenByHand) {
  const auto expect = [](const char* type, const char* params, const Values& plain,
                         const Values& edited) {
    SCOPED_TRACE(std::string(type) + ' ' + params);
    expect_rates(schedule(type, params), plain);
    expect_rates(schedule(type, params), edited, {.base = 1}, 2.0);
  };
  expect("StepLR", "step_size: 3, gamma: 0.5", {1, 1, 1, 0.5, 0.5, 0.5, 0.25},
         {1, 2, 2, 1, 1, 1, 0.5});
  expect("MultiStepLR", "milestones: [4, 0, 2, 2], gamma: 0.5", {0.5, 0.5, 0.125, 0.125, 0.0625},
         {0.5, 2, 0.5, 0.5, 0.25});
  expect("ExponentialLR", "gamma: 0.5", {1, 0.5, 0.25, 0.125}, {1, 2, 1, 0.5});
  expect("LinearLR", "start_factor: 0.25, end_factor: 0.75, total_iters: 4",
         {0.25, 0.375, 0.5, 0.625, 0.75, 0.75}, {0.25, 2, 8. / 3, 10. / 3, 4, 4});
  expect("LinearLR", "", {1. / 3, 7. / 15, 0.6, 11. / 15, 13. / 15, 1, 1}, {1. / 3, 2, 18. / 7});
  expect("ConstantLR", "factor: 0.25, total_iters: 2", {0.25, 0.25, 1, 1}, {0.25, 2, 8, 8});
  expect("CosineAnnealingLR", "T_max: 3, eta_min: 0.2",
         {1, 0.8, 0.4, 0.2, 0.4, 0.8, 1, 0.8, 0.4, 0.2, 0.4}, {1, 2, 0.8, 0.2, 0.4, 0.8, 1});
  expect("CosineAnnealingLR", "T_max: 1", {1, 0, 1, 0, 1}, {1, 2, 3, 0, 1});
}

}  // namespace
}  // namespace tessera::config
