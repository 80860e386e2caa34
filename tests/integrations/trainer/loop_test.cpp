#include <c10/util/ScopeExit.h>
#include <tessera/sync_batch_norm.h>

#include <atomic>
#include <cmath>
#include <fstream>
#include <thread>

#include "tests/integrations/trainer/regression.h"

namespace tessera::testing {
namespace {

using ::testing::NanSensitiveDoubleNear;
using ::testing::Pointwise;

void expect_plain_result(Trainer& trainer, const Lesson& lesson, int64_t epochs) {
  const auto plain = seeded<Mlp>(0);
  torch::optim::AdamW optimizer(plain->parameters(), gentle_adamw());
  const std::vector<double> losses =
      train_plainly(*plain, optimizer, lesson.data, trainer.engine().train_batch_size(), epochs);
  const std::vector<double>& seen = lesson.recorder->losses;
  ASSERT_LE(seen.size(), losses.size());
  EXPECT_EQ(trainer.total_steps(), losses.size());
  EXPECT_THAT(seen, Pointwise(NanSensitiveDoubleNear(1e-5),
                              std::vector(losses.end() - std::ssize(seen), losses.end())));
  EXPECT_TRUE(same_weights(trainer.engine().state_dict(), *plain));
}

// F02, F03, F41
TEST(Loop, FollowsOneProcessThroughUnevenEndsAndTokenWeights) {
  const Modes modes{.offloads = {Offload::none, Offload::nvme}, .accumulations = {1, 3}};
  for_each(modes, [](const Mode& mode) {
    // One rank alone has a last batch, or the window ends early on a short round.
    for (const int64_t extra : {1, 5 * world_size() - 1}) {
      Lesson lesson(int64_t{4} * mode.accumulation * world_size() + extra);
      Trainer trainer(lesson.model, {.config = mode.config(), .epochs = 2}, lesson.options());
      EXPECT_TRUE(trainer.train());
      expect_plain_result(trainer, lesson, 2);
    }
  });
}

/// Counts the batches that other threads fetch, and fails at one of them.
struct Watched : torch::data::Dataset<Watched> {
  explicit Watched(const Regression& its) : data(its) {}

  torch::data::Example<> get(size_t index) override { return data.get(index); }
  std::optional<size_t> size() const override { return data.size(); }
  std::vector<torch::data::Example<>> get_batch(c10::ArrayRef<size_t> indices) override {
    *busy = true;
    const auto leave = c10::make_scope_exit([&] { *busy = false; });
    if (std::this_thread::get_id() == owner) return data.get_batch(indices);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (++*ahead == 3) throw std::runtime_error("a bad sample");
    return data.get_batch(indices);
  }

  Regression data;
  std::thread::id owner = std::this_thread::get_id();
  std::shared_ptr<std::atomic<int>> ahead = std::make_shared<std::atomic<int>>();
  std::shared_ptr<std::atomic<bool>> busy = std::make_shared<std::atomic<bool>>();
};

TEST(Loop, FetchesAheadWhenAskedButNeverBesideACallback) {
  for (const bool asked : {false, true}) {
    Lesson lesson(int64_t{4} * 5 * world_size());
    const Watched data(lesson.data);
    TrainerOptions options = lesson.options();
    options.training = Task(data, [&](const at::Tensor& x, const at::Tensor& y) {
      return Regression::weighted(*lesson.model, x, y);
    });
    lesson.recorder->after_step = [&](Trainer&, const StepReport&) { EXPECT_FALSE(*data.busy); };
    Trainer trainer(lesson.model,
                    {.config = Mode{.accumulation = 2}.config(), .epochs = 2, .fetch_ahead = asked},
                    options);
    if (asked) {
      EXPECT_THAT(refusal<std::runtime_error>([&] { trainer.train(); }), HasSubstr("a bad sample"));
    }
    EXPECT_TRUE(trainer.train());
    expect_plain_result(trainer, lesson, 2);
    // All but the first of each epoch, and the failed one again.
    EXPECT_EQ(*data.ahead, asked ? 2 * 4 + 1 : 0);
  }
}

TEST(Loop, LetsACallbackReadWeightsWhoseUpdateIsPending) {
  const auto sums_under = [](const char* overlap) {
    Lesson lesson(int64_t{4} * 3 * world_size());
    std::vector<double> sums;
    lesson.recorder->after_step = [&](Trainer&, const StepReport&) {
      sums.push_back(lesson.model->layers[1]->weight.sum(at::kFloat).item<double>());
    };
    const Mode mode{2, Offload::nvme, Place::cpu, 1, at::kBFloat16};
    Trainer(lesson.model, {.config = mode.config({overlap})}, lesson.options()).train();
    return sums;
  };
  EXPECT_EQ(sums_under("tessera.overlap_update=true"), sums_under("tessera.overlap_update=false"));
}

TEST(Loop, KeepsAFillerOutOfTheStatisticsOfSyncBatchNorm) {
  const auto add_norm = [](Mlp& net, const auto& norm) {
    net.register_module("norm", norm);
    return [&net, norm](const at::Tensor& x, const at::Tensor& y) {
      return (norm.ptr()->forward(net.forward(x).unsqueeze(1)).squeeze(1) - y).square().mean();
    };
  };
  // The second step has one sample, on one rank.
  Lesson lesson(int64_t{4} * world_size() + 1);
  TrainerOptions options = lesson.options();
  options.training = Task(lesson.data, add_norm(*lesson.model, SyncBatchNorm(1)));
  Trainer trainer(lesson.model, {.config = Mode().config(), .epochs = 1}, options);
  trainer.train();

  const auto plain = seeded<Mlp>(0);
  const auto loss = add_norm(*plain, torch::nn::BatchNorm1d(1));
  torch::optim::AdamW optimizer(plain->parameters(), gentle_adamw());
  DistributedSampler order(*lesson.data.size(), World::single_process());
  order.reset();
  while (const auto indices = order.next(trainer.engine().train_batch_size())) {
    const at::Tensor rows = torch::tensor(std::vector<int64_t>(indices->begin(), indices->end()));
    optimizer.zero_grad();
    loss(lesson.data.inputs.index({rows}), lesson.data.targets.index({rows})).backward();
    optimizer.step();
  }
  const StateDict state = trainer.engine().state_dict();
  EXPECT_TRUE(same_weights(state, *plain));
  EXPECT_TRUE(near(state["norm.running_var"], plain->named_buffers()["norm.running_var"]));
}

TEST(Loop, RunsOnAnAcceleratorAndWithUnmanagedAccumulation) {
  for_each(
      {.stages = {1, 3}, .offloads = {Offload::cpu}, .places = {Place::late}, .accumulations = {2}},
      [](const Mode& mode) {
        Lesson lesson(29);
        Trainer trainer(lesson.model,
                        {.config = mode.config({"managed_gradient_accumulation=false"})},
                        lesson.options(mode.device()));
        trainer.train();
        expect_plain_result(trainer, lesson, 1);
      });
}

TEST(Loop, EndsAtTheFirstLimitAndCallsBackInOrder) {
  const auto events = [](TrainerArguments arguments) {
    Lesson lesson(15);
    arguments.config = Mode().config({"train_micro_batch_size_per_gpu=null", "train_batch_size=6"});
    TrainerOptions options = lesson.options();
    options.evaluation = options.training;
    Trainer(lesson.model, arguments, options).train();
    return lesson.recorder->events;
  };
  EXPECT_EQ(events({}), "begin 1 2 3 epoch0 eval end");
  EXPECT_EQ(events({.steps = 4}), "begin 1 2 3 epoch0 4 eval end");
  EXPECT_EQ(events({.steps = 4, .epochs = 2}), "begin 1 2 3 epoch0 eval 4 eval end");
  EXPECT_EQ(events({.steps = 9, .epochs = 2, .drop_last = true, .eval_every = 3}),
            "begin 1 2 epoch0 3 eval 4 epoch1 eval end");
  const TemporaryFolder folder = TemporaryFolder::shared();
  EXPECT_EQ(events({.output = folder.path(), .save_every = 2}),
            "begin 1 2 global_step2 3 epoch0 eval global_step3 end");
}

// F37
TEST(Loop, StopsOnOneRanksWishAndResumesInsideAnEpochOnAnotherStage) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  TrainerArguments arguments{
      .config = Mode{.stage = 2, .accumulation = 2}.config({"comet.api_key=secret"}),
      .output = folder.path(),
      .epochs = 3};
  const int64_t samples = 20 * world_size() + 1;
  {
    Lesson lesson(samples);
    lesson.recorder->after_step = [](Trainer& trainer, const StepReport& report) {
      if (report.step == 4 && rank() == world_size() - 1) trainer.stop();
    };
    EXPECT_FALSE(Trainer(lesson.model, arguments, lesson.options()).train());
    EXPECT_EQ(lesson.recorder->events, "begin 1 2 3 epoch0 4 global_step4 end");
  }
  Lesson lesson(samples);
  EXPECT_THAT(refusal([&] { Trainer(lesson.model, arguments, lesson.options()); }),
              HasSubstr("add --resume"));
  const Config saved = Config::from_file(folder.path() / "resolved_config.json");
  EXPECT_EQ(saved.get<int>("train_batch_size"), 8 * world_size());
  EXPECT_THAT(saved.to_json(), Not(HasSubstr("secret")));

  arguments.resume = true;
  arguments.config = Mode{.stage = 3}.config({"train_micro_batch_size_per_gpu=8"});
  arguments.seed = 1;
  EXPECT_THAT(refusal([&] { Trainer(seeded<Mlp>(0), arguments, lesson.options()).train(); }),
              HasSubstr("had seed 0"));
  arguments.seed = 0;
  Trainer trainer(lesson.model, arguments, lesson.options());
  EXPECT_TRUE(trainer.train());
  EXPECT_EQ(lesson.recorder->events, "begin 5 6 epoch1 7 8 9 epoch2 global_step9 end");
  expect_plain_result(trainer, lesson, 3);
  std::ifstream metrics(folder.path() / "metrics.jsonl");
  EXPECT_EQ(std::count(std::istreambuf_iterator<char>(metrics), {}, '\n'), 9);
}

TEST(Loop, SavesOnAStopInTheLastStep) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  Lesson lesson(1);
  lesson.recorder->after_step = [](Trainer& trainer, const StepReport& /*report*/) {
    if (rank() == 0) trainer.stop();
  };
  TrainerOptions options = lesson.options();
  options.save_at_end = false;
  EXPECT_TRUE(Trainer(lesson.model, {.output = folder.path()}, options).train());
  EXPECT_EQ(lesson.recorder->events, "begin 1 epoch0 global_step1 end");
}

TEST(Loop, AFailureOnOneRankReachesAllAndTheStepCanBeRepeated) {
  for_each({.accumulations = {2}}, [](const Mode& mode) {
    Lesson lesson(30 * int64_t{world_size()});
    TrainerOptions options = lesson.options();
    int batches = 0;
    options.training = Task(lesson.data, [&](const at::Tensor& x, const at::Tensor& y) {
      if (++batches == 4 && rank() == 0) throw std::runtime_error("a bad batch");
      return Regression::weighted(*lesson.model, x, y);
    });
    lesson.recorder->after_step = [](Trainer& /*trainer*/, const StepReport& report) {
      if (report.step == 4 && rank() == 0) throw std::runtime_error("a bad callback");
    };
    Trainer trainer(lesson.model, {.config = mode.config()}, options);
    EXPECT_THAT(refusal<std::runtime_error>([&] { trainer.train(); }), HasSubstr("a bad batch"));
    EXPECT_THAT(refusal<std::runtime_error>([&] { trainer.train(); }), HasSubstr("a bad callback"));
    expect_plain_result(trainer, lesson, 1);
  });
}

// F41
TEST(Loop, RanksThatBringDifferentDataOrArgumentsAreTold) {
  SKIP_UNLESS(world_size() > 1);
  Lesson lesson(rank() == 0 ? 20 : 16);
  EXPECT_THAT(refusal<PeerError>([&] { Trainer(lesson.model, {}, lesson.options()); }),
              AllOf(HasSubstr("rank 0 has 20 training"), HasSubstr("rank 1 has 16")));
  Lesson alike(30);
  for (const TrainerArguments& own : {TrainerArguments{.drop_last = rank() == 0},
                                      TrainerArguments{.eval_batch_size = 1 + rank()}}) {
    EXPECT_THAT(refusal<PeerError>([&] { Trainer(alike.model, own, alike.options()); }),
                HasSubstr("the same arguments"));
  }
}

TEST(Loop, UsesDeterministicKernelsIfAskedAndPutsTheProgramsChoiceBack) {
  at::Context& context = at::globalContext();
  context.setBenchmarkCuDNN(true);
  for (const bool deterministic : {false, true}) {
    Lesson lesson(1);
    lesson.recorder->after_step = [&](Trainer& /*trainer*/, const StepReport& /*report*/) {
      EXPECT_EQ(context.benchmarkCuDNN(), !deterministic);
      // Where indices repeat, any of the values may win.
      torch::zeros({1}).put_(torch::tensor({0, 0}), torch::ones({2}));
    };
    Trainer trainer(lesson.model, {.deterministic = deterministic}, lesson.options());
    if (deterministic) {
      EXPECT_THAT(refusal<std::exception>([&] { trainer.train(); }),
                  HasSubstr("not have a deterministic"));
    } else {
      EXPECT_TRUE(trainer.train());
    }
    EXPECT_FALSE(context.deterministicAlgorithms());
    EXPECT_TRUE(context.benchmarkCuDNN());
  }
  context.setBenchmarkCuDNN(false);
}

TEST(Evaluation, CountsEachSampleOnceAndRestoresEachModulesMode) {
  for_each({}, [](const Mode& mode) {
    Lesson lesson(4 * world_size() + 1);
    Mlp& model = *lesson.model;
    const at::Tensor errors =
        (model.forward(lesson.data.inputs) - lesson.data.targets).abs().sum(1);
    const Score expected = Regression::weighted(model, lesson.data.inputs, lesson.data.targets);
    const Task task(lesson.data, [&](const torch::data::Example<>& batch) {
      EXPECT_FALSE(model.is_training() || at::GradMode::is_enabled());
      Score score = Regression::weighted(model, batch.data, batch.target);
      const at::Tensor own = (model.forward(batch.data) - batch.target).abs().sum(1);
      const auto samples = static_cast<double>(own.numel());
      score.metrics = {{"mean", {own.mean().item<double>(), ReduceOp::mean, samples}},
                       {"samples", {samples, ReduceOp::sum}},
                       {"least", {own.min().item<double>(), ReduceOp::min}},
                       {"most", {own.max().item<double>(), ReduceOp::max}}};
      if (rank() == 0) score.metrics["rare"] = {.value = 7, .weight = 1};
      return score;
    });
    model.layers[1]->eval();
    Trainer trainer(lesson.model, {.config = mode.config()},
                    {.evaluation = task, .engine = {.log = lesson.log.sink()}});
    const Metrics metrics = trainer.evaluate();
    EXPECT_NEAR(metrics.at("loss"), expected.loss.item<double>(), 1e-6);
    EXPECT_NEAR(metrics.at("mean"), errors.mean().item<double>(), 1e-5);
    EXPECT_NEAR(metrics.at("least"), errors.min().item<double>(), 1e-5);
    EXPECT_NEAR(metrics.at("most"), errors.max().item<double>(), 1e-5);
    EXPECT_EQ(metrics.at("samples"), errors.numel());
    EXPECT_EQ(metrics.at("rare"), 7);
    EXPECT_TRUE(model.is_training() && model.layers[0]->is_training());
    EXPECT_FALSE(model.layers[1]->is_training());
  });
}

TEST(Evaluation, TakesEachKindOfDataInTheEnginesDtype) {
  Lesson lesson(11);
  const at::Tensor& inputs = lesson.data.inputs;
  const auto sum = [](const at::Tensor& x) { return x.to(at::kDouble).sum(1).mean(); };
  const auto cast_sum = [&](const at::Tensor& x) {
    EXPECT_EQ(x.scalar_type(), at::kBFloat16);
    return sum(x);
  };
  const auto of_pair = [&](const at::Tensor& x, const at::Tensor& /*y*/) { return cast_sum(x); };
  const auto of_indices = [&](const Task::Indices& indices, at::Device device) {
    const at::Tensor rows = torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
    return sum(inputs.index({rows}).to(device, at::kBFloat16));
  };
  Trainer trainer(lesson.model, {.precision = Precision::bf16},
                  {.engine = {.log = lesson.log.sink()}});
  for (const Task& task :
       {Task(lesson.data, of_pair),
        Task(lesson.data.map(torch::data::transforms::Stack<>()), of_pair),
        Task(torch::data::datasets::TensorDataset(inputs), cast_sum), Task(11, of_indices)}) {
    EXPECT_NEAR(trainer.evaluate(task).at("loss"), sum(inputs.to(at::kBFloat16)).item<double>(),
                1e-9);
  }
}

/// Plain SGD, halved after every update.
struct OwnTrainer : Trainer {
  using Trainer::Trainer;

  OptimizerSource create_optimizer() override {
    created += "optimizer ";
    return OptimizerFactory([rate = arguments().learning_rate.value()](const Groups& groups) {
      return std::make_shared<torch::optim::SGD>(groups, rate);
    });
  }
  SchedulerSource create_scheduler(torch::optim::Optimizer& optimizer) override {
    if (std::exchange(fails_once, false)) throw std::runtime_error("no schedule yet");
    created += "scheduler";
    return std::make_shared<torch::optim::StepLR>(optimizer, 1, 0.5);
  }

  std::string created;
  bool fails_once = false;
};

void expect_ownership(const Mode& mode, bool own_optimizer, bool own_scheduler) {
  Config config = mode.config();
  if (own_optimizer) config.assign("optimizer=null");
  if (!own_scheduler)
    config.assign(R"(scheduler={type: "StepLR", params: {step_size: 1, gamma: 0.8}})");
  Lesson lesson(16 * int64_t{world_size()});
  OwnTrainer trainer(lesson.model, {.config = config, .learning_rate = 2e-3},
                     lesson.options(mode.device()));
  trainer.train();
  EXPECT_EQ(trainer.created,
            std::string(own_optimizer ? "optimizer " : "") + (own_scheduler ? "scheduler" : ""));

  const auto plain = seeded<Mlp>(0);
  OptimizerPtr optimizer = std::make_shared<torch::optim::SGD>(plain->parameters(), 2e-3);
  if (!own_optimizer) {
    optimizer = std::make_shared<torch::optim::AdamW>(plain->parameters(), gentle_adamw().lr(2e-3));
  }
  torch::optim::StepLR own(*optimizer, 1, 0.5);
  torch::optim::OptimizerOptions& group = optimizer->param_groups()[0].options();
  train_plainly(*plain, *optimizer, lesson.data, 4 * int64_t{world_size()}, 1,
                [&] { own_scheduler ? own.step() : group.set_lr(group.get_lr() * 0.8); });
  EXPECT_TRUE(same_weights(trainer.engine().state_dict(), *plain));
}

TEST(Overrides, AreCalledOnlyWhereTheConfigHasNoSuchSection) {
  for_each_stage_and_offload([](const Mode& mode) {
    for (const bool own_optimizer : {false, true}) {
      for (const bool own_scheduler : {false, true})
        expect_ownership(mode, own_optimizer, own_scheduler);
    }
  });
}

TEST(Overrides, ASchedulerThatFailedIsAskedForAgain) {
  Lesson lesson(99);
  OwnTrainer trainer(lesson.model, {.steps = 2, .learning_rate = 0.01}, lesson.options());
  trainer.fails_once = true;
  EXPECT_THAT(refusal<std::runtime_error>([&] { trainer.train(); }), HasSubstr("no schedule yet"));
  trainer.train();
  EXPECT_EQ(trainer.created, "optimizer scheduler");
}

TEST(Overrides, DefaultToAdamWWithAWarmUp) {
  Lesson lesson(99);
  Trainer trainer(lesson.model,
                  {.steps = 4, .learning_rate = 0.03, .weight_decay = 0.5, .warmup_steps = 3},
                  lesson.options());
  trainer.train();
  EXPECT_THAT(lesson.recorder->rates, Pointwise(DoubleNear(1e-12), {0.01, 0.02, 0.03, 0.03}));
  EXPECT_EQ(trainer.engine().config().get<std::string>("optimizer.type"), "AdamW");
  EXPECT_EQ(trainer.engine().parameter_table().at(0).weight_decay, 0.5);
}

}  // namespace
}  // namespace tessera::testing
