#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

/// A run whose evaluation after step n gives the n-th of `scores`.
struct ScoredRun {
  ScoredRun(std::vector<double> given, const TrainerArguments& arguments, size_t samples = 6)
      : scores(std::move(given)), trainer(lesson.model, arguments, options(samples)) {}

  TrainerOptions options(size_t samples) {
    TrainerOptions all = lesson.options();
    all.evaluation = Task(samples, [this](const Task::Indices& /*indices*/, at::Device /*device*/) {
      const double score = scores.at(trainer.engine().global_steps() - 1);
      return Score{.loss = torch::tensor(-score, at::kDouble), .metrics = {{"accuracy", {score}}}};
    });
    return all;
  }

  int64_t steps() { return trainer.engine().global_steps(); }

  Lesson lesson{60};
  std::vector<double> scores;
  Trainer trainer;
};

TrainerArguments scored_arguments(const TemporaryFolder& folder, int64_t steps) {
  return {
      .output = folder.path(), .steps = steps, .batch_size = 6, .eval_every = 1, .resume = true};
}

TEST(TheBestCheckpoint, OutlastsKeepLastAndAResume) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const std::vector<double> scores = {1, 5, 2, NAN, 3, 4, 6};
  TrainerArguments arguments = scored_arguments(folder, 4);
  arguments.best_metric = "max:accuracy";
  arguments.save_every = 1;
  arguments.keep_last = 1;
  StateDict at_its_best;
  ScoredRun first(scores, arguments);
  first.lesson.recorder->after_step = [&](Trainer& trainer, const StepReport& report) {
    if (report.step == 2) at_its_best = trainer.engine().state_dict();
  };
  first.trainer.train();

  ScoredRun second(scores, scored_arguments(folder, 6));
  second.trainer.train();
  EXPECT_EQ(second.trainer.best().value().step, 2);
  EXPECT_EQ(second.trainer.best().value().value, 5);
  second.trainer.load_best();
  EXPECT_TRUE(identical(second.trainer.engine().state_dict(), at_its_best));

  ScoredRun third(scores, scored_arguments(folder, 7));
  third.trainer.train();
  EXPECT_EQ(third.trainer.best().value().step, 7);
  EXPECT_EQ(third.trainer.best().value().path, folder.path() / "checkpoints/best");
}

TEST(TheBestCheckpoint, IsKeptIfTheRunDiedAfterItAndBeforeItsNextSave) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  TrainerArguments arguments = scored_arguments(folder, 4);
  arguments.best_metric = "loss";
  {
    ScoredRun first({1, 2, 9}, arguments);
    EXPECT_THROW(first.trainer.train(), std::exception);  // It has no fourth score.
  }
  ScoredRun second({1, 2, 3, 4}, arguments);
  second.trainer.train();
  EXPECT_EQ(second.lesson.recorder->losses.size(), 3) << "it resumes after the first evaluation";
  EXPECT_EQ(second.trainer.best().value().value, -9);
  second.trainer.load_best();

  EXPECT_THAT(refusal<Error>([&] { const ScoredRun other({}, arguments, 12); }),
              HasSubstr("on other data"));
  arguments.best_metric = "max:accuracy";
  EXPECT_THAT(refusal<Error>([&] { const ScoredRun other({}, arguments); }),
              HasSubstr("another metric"));
}

TEST(TheBestCheckpoint, OfALastEvaluationIsReplacedByAResumedRun) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  for (const int64_t steps : {3, 5}) {
    TrainerArguments arguments = scored_arguments(folder, steps);
    arguments.eval_every = 2;
    arguments.best_metric = "loss";
    ScoredRun run({1, 2, 3, 4, 5}, arguments);
    run.lesson.recorder->after_step = [](Trainer& trainer, const StepReport&) {
      trainer.evaluate();
    };
    run.trainer.train();
    EXPECT_EQ(run.trainer.best().value().step, steps);
    EXPECT_FALSE(exists(folder.path() / "checkpoints/best.2"));
  }
}

TEST(TheBestCheckpoint, ByAMistypedMetricCostsNoTraining) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  TrainerArguments arguments = scored_arguments(folder, 2);
  arguments.best_metric = "max:acuracy";
  EXPECT_THAT(refusal<Error>([&] {
                ScoredRun({1, 2}, arguments).trainer.train();
              }),
              HasSubstr("has accuracy, loss"));
  EXPECT_TRUE(exists(folder.path() / "checkpoints/global_step1"));
}

TEST(EarlyStopping, CountsAcrossAResumeAndStaysStopped) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const std::vector<double> scores = {1, 2, 2.05, 1, 2.08, 1, 1, 1};
  const auto steps_after = [&](const TrainerArguments& arguments) {
    ScoredRun run(scores, arguments);
    EXPECT_TRUE(run.trainer.train());
    return std::pair(run.steps(), run.trainer.best().value().step);
  };
  TrainerArguments arguments = scored_arguments(folder, 3);
  arguments.patience = 3;
  arguments.min_delta = 0.1;
  EXPECT_THAT(steps_after(arguments), ::testing::Pair(3, 3));
  arguments = scored_arguments(folder, 8);
  for (int round = 0; round < 2; ++round)
    EXPECT_THAT(steps_after(arguments), ::testing::Pair(5, 5));
  arguments.patience = 5;
  EXPECT_THAT(steps_after(arguments), ::testing::Pair(7, 5));
}

TEST(EarlyStopping, RefusesWhatItCouldNotJudge) {
  const auto refused = [](const TrainerArguments& arguments) {
    return refusal<Error>([&] { ScoredRun({1}, arguments).trainer.train(); });
  };
  EXPECT_THAT(refused({.steps = 1, .best_metric = "accuracy"}), HasSubstr("as in max:accuracy"));
  EXPECT_THAT(refused({.steps = 1, .patience = 2}), HasSubstr("give --eval-every"));
}

}  // namespace
}  // namespace tessera::testing
