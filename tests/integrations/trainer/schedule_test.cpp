// The rates of a run that is stopped and resumed.

#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

using ::testing::DoubleEq;
using ::testing::Pointwise;

class AResumedSchedule : public ::testing::Test {
 protected:
  static constexpr const char* kDecaying = R"(
      optimizer: {type: "AdamW", params: {lr: "auto"}},
      scheduler: {type: "WarmupDecayLR", params: {warmup_max_lr: "auto", warmup_num_steps: "auto"}})";

  /// Trains on 12 samples for each rank, from where the last call stopped. Returns the rates.
  std::vector<double> rates(TrainerArguments arguments, int64_t stop_after = 0) {
    arguments.output = folder.path() / run_name;
    arguments.resume = true;
    arguments.epochs = 2;
    arguments.micro_batch_size = arguments.micro_batch_size.value_or(2);
    const auto model = seeded<Mlp>(0);
    const auto recorder = std::make_shared<Recorder>();
    recorder->after_step = [&](Trainer& trainer, const StepReport& report) {
      if (after_step) after_step(trainer.engine());
      if (report.step == stop_after) trainer.stop();
    };
    Trainer trainer(model, arguments,
                    {.training = Regression(int64_t{12} * world_size()).task(model),
                     .callbacks = {recorder},
                     .engine = {.device = at::kCPU, .log = log.sink()}});
    trainer.train();
    total_steps = trainer.total_steps();
    last_step = trainer.engine().global_steps();
    rate_on_record = *trainer.arguments().learning_rate;
    return recorder->rates;
  }

  /// Stops after steps 3 and 7, and goes on with `later` each time.
  void expect_as_unbroken(const TrainerArguments& first, const TrainerArguments& later) {
    run_name += "a";
    const std::vector<double> unbroken = rates(first);
    run_name += "a";
    std::vector<double> broken = rates(first, 3);
    for (const int64_t stop_after : {7, 0}) {
      for (const double rate : rates(later, stop_after)) broken.push_back(rate);
    }
    EXPECT_THAT(broken, Pointwise(DoubleEq(), unbroken));
  }

  TemporaryFolder folder = TemporaryFolder::shared();
  std::string run_name = "run";
  Log log;
  std::function<void(Engine&)> after_step;
  int64_t total_steps = 0;
  int64_t last_step = 0;
  double rate_on_record = 0;
};

TEST_F(AResumedSchedule, KeepsTheRateAndWarmUpOfFlagsThatAreLeftOut) {
  const Config decaying = Config::from_string(kDecaying);
  const Config own_peak = Config(decaying).set("scheduler.params.warmup_max_lr", 0.5);
  for (const Config& config : {decaying, own_peak, Config()}) {
    expect_as_unbroken({.config = config, .learning_rate = 0.01, .warmup_steps = 5},
                       {.config = config});
  }
}

TEST_F(AResumedSchedule, FillsItsPeakWithTheSavedRate) {
  const Config config = Config::from_string(kDecaying);
  expect_as_unbroken({.config = config, .assignments = {"optimizer.params.lr=0.01"}},
                     {.config = config, .assignments = {"optimizer.params.lr=0.5"}});
}

TEST_F(AResumedSchedule, EndsWithTheRunWhateverTheBatch) {
  const Config config = Config::from_string(kDecaying);
  for (const auto& [micro_batch, steps] : {std::pair(1, 20), std::pair(5, 8), std::pair(12, 6)}) {
    run_name += "a";
    rates({.config = config}, 4);
    for (const int64_t stop_after : {5, 0}) {
      const auto seen = rates({.config = config, .micro_batch_size = micro_batch}, stop_after);
      EXPECT_THAT(seen, ::testing::Each(::testing::Gt(0)));
      EXPECT_EQ(total_steps, steps);
    }
    EXPECT_EQ(last_step, steps);
  }
}

TEST_F(AResumedSchedule, EndsWithTheRunIfShortStepsAreNowDropped) {
  TrainerArguments arguments{.config = Config::from_string(kDecaying), .micro_batch_size = 5};
  rates(arguments, 3);
  arguments.drop_last = true;
  EXPECT_THAT(rates(arguments), ElementsAre(::testing::Gt(0), ::testing::Gt(0)));
  EXPECT_EQ(total_steps, 5);
}

TEST_F(AResumedSchedule, GoesToTheFullRateIfItsWarmUpIsCalledOff) {
  rates({.learning_rate = 0.01, .warmup_steps = 10}, 2);
  EXPECT_EQ(rates({.warmup_steps = 0}).back(), 0.01);
}

TEST_F(AResumedSchedule, WarnsOfAPeakThatReplacesTheSavedRate) {
  const auto with = [](double rate, double peak) {
    Config config = Config::from_string(kDecaying);
    config.set("optimizer.params.lr", rate).set("scheduler.params.warmup_max_lr", peak);
    return TrainerArguments{.config = config};
  };
  rates(with(0.001, 0.002), 2);
  rates(with(0.003, 0.002), 3);
  EXPECT_THAT(log.text, Not(HasSubstr("holds from now on")));
  rates(with(0.001, 0.02));
  EXPECT_THAT(log.text, HasSubstr("warmup_max_lr to 0.002"));
}

TEST_F(AResumedSchedule, KeepsItsLengthIfTheProgramChangedTheBatch) {
  after_step = [](Engine& engine) {
    engine.set_train_micro_batch_size(engine.global_steps() < 5 ? 1 : 2);
  };
  const TrainerArguments arguments{.config = Config::from_string(kDecaying)};
  expect_as_unbroken(arguments, arguments);
}

TEST_F(AResumedSchedule, TakesAFlagWithTheOptimizersOwnDefaultRate) {
  const Config config = Config::from_string(R"(optimizer: {type: "AdamW"})");
  EXPECT_THAT(rates({.config = config}, 1), ElementsAre(1e-3));
  EXPECT_EQ(rate_on_record, 1e-3);
  EXPECT_THAT(rates({.config = config, .learning_rate = 1e-3}, 2), ElementsAre(1e-3));
}

}  // namespace
}  // namespace tessera::testing
