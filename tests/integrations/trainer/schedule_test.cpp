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
                     {.config = config});
}

TEST_F(AResumedSchedule, FollowsARateThatTheUserHasChanged) {
  const auto stating = [](const char* text, const char* key, double rate) {
    return TrainerArguments{.config = Config::from_string(text).set(key, rate), .warmup_steps = 5};
  };
  for (const auto& [text, key] :
       {std::pair("{}", "optimizer.params.lr"), std::pair(kDecaying, "optimizer.params.lr"),
        std::pair(kDecaying, "scheduler.params.warmup_max_lr")}) {
    const TrainerArguments before = stating(text, key, 0.01);
    const TrainerArguments after = stating(text, key, 0.03);
    TrainerArguments by_flag = before;
    by_flag.learning_rate = 0.02;
    run_name += "a";
    const std::vector<double> higher = rates(after);
    for (const TrainerArguments& first : {before, by_flag}) {
      SCOPED_TRACE(c10::str(text, " with ", key, first.learning_rate ? " under a flag" : ""));
      run_name += "a";
      rates(first, 3);
      std::vector<double> seen = rates(after, 7);
      for (const double rate : rates(after)) seen.push_back(rate);
      EXPECT_THAT(seen,
                  Pointwise(DoubleNear(1e-12), std::vector(higher.begin() + 3, higher.end())));
      EXPECT_EQ(rate_on_record, 0.03);
    }
  }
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

/// Plain SGD, from the Trainer's arguments.
struct SgdTrainer : Trainer {
  using Trainer::Trainer;

  OptimizerSource create_optimizer() override {
    const auto options = torch::optim::SGDOptions(*arguments().learning_rate)
                             .weight_decay(*arguments().weight_decay);
    return OptimizerFactory([options](const Groups& groups) {
      return std::make_shared<torch::optim::SGD>(groups, options);
    });
  }
};

TEST(AResumedRun, TakesANewRateAndDecayAsPlainLibTorchDoesAndKeepsThem) {
  const Regression data(8 * int64_t{world_size()});
  const auto plain = seeded<Mlp>(0);
  torch::optim::SGD sgd(plain->parameters(), torch::optim::SGDOptions(0.01).weight_decay(0.1));
  int updates = 0;
  train_plainly(*plain, sgd, data, 2 * int64_t{world_size()}, 1, [&] {
    if (++updates != 2) return;
    static_cast<torch::optim::SGDOptions&>(sgd.param_groups()[0].options())
        .lr(0.05)
        .weight_decay(0.5);
  });
  const Config named = Config::from_string(R"(optimizer: {type: "SGD"})");
  const auto stating = [&](double rate, double decay) {
    return TrainerArguments{.config = Config(named)
                                          .set("optimizer.params.lr", rate)
                                          .set("optimizer.params.weight_decay", decay)};
  };
  const auto flagging = [](const Config& config, double rate, double decay) {
    return TrainerArguments{.config = config, .learning_rate = rate, .weight_decay = decay};
  };
  const TrainerArguments first = stating(0.01, 0.1);
  const std::map<std::string, std::vector<TrainerArguments>> cases = {
      {"the config", {first, stating(0.05, 0.5), stating(0.05, 0.5)}},
      {"a config that then says nothing", {first, stating(0.05, 0.5), {.config = named}}},
      {"flags over the config", {first, flagging(first.config, 0.05, 0.5), first}},
      {"the program's optimizer", {flagging({}, 0.01, 0.1), flagging({}, 0.05, 0.5), {}}}};
  for (const auto& [name, parts] : cases) {
    const TemporaryFolder folder = TemporaryFolder::shared();
    StateDict weights;
    int64_t steps = 1;
    for (TrainerArguments arguments : parts) {
      arguments.output = folder.path();
      arguments.resume = true;
      arguments.micro_batch_size = 2;
      arguments.gradient_clipping = 0;  // As in the oracle.
      arguments.steps = ++steps;
      Lesson lesson(data.inputs.size(0));
      SgdTrainer trainer(lesson.model, arguments, lesson.options());
      trainer.train();
      weights = trainer.engine().state_dict();
    }
    EXPECT_TRUE(same_weights(weights, *plain)) << name;
  }
}

}  // namespace
}  // namespace tessera::testing
