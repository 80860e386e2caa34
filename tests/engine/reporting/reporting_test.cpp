#include <fstream>
#include <map>

#include "engine/config/resolve.h"
#include "engine/monitor/trial.h"
#include "engine/monitor/trial_report.h"
#include "tests/engine/harness/modes.h"
#include "tests/engine/harness/nets.h"

namespace tessera::testing {
namespace {

struct Curves : Monitor {
  void write(std::span<const Measurement> measurements) override {
    for (const Measurement& each : measurements) by_name[each.name].push_back(each);
  }

  std::vector<double> values(const std::string& name) {
    std::vector<double> result;
    for (const Measurement& each : by_name["Train/Samples/" + name]) result.push_back(each.value);
    return result;
  }

  std::map<std::string, std::vector<Measurement>> by_name;
};

struct FailingMonitor : Monitor {
  void write(std::span<const Measurement> /*measurements*/) override {
    throw std::runtime_error("the cable is out");
  }
};

/// One micro-batch whose loss is `value`.
void feed(Engine& engine, Probe& model, double value, const BackwardOptions& options = {}) {
  const at::Tensor loss = engine.forward([&] {
    const at::Tensor sum = model.weights[0].sum().to(at::kFloat) / 64;
    return sum - sum.detach() + value;
  });
  engine.backward(loss, options);
  loss.detach().zero_();  // As reducing it in place would.
  engine.step();
}

std::shared_ptr<Probe> probe() { return std::make_shared<Probe>(std::vector<int64_t>{4}); }

TEST(Monitors, GetTheWeightedMeanLossOfTheGlobalBatchThoughOnlyRankZeroHasThem) {
  for_each({.stages = {0, 3}, .places = {Place::cpu, Place::late}, .accumulations = {2}},
           [](const Mode& mode) {
             const auto model = probe();
             const auto curves = std::make_shared<Curves>();
             Engine engine = mode.engine(model, {}, {.monitors = {rank() == 0 ? curves : nullptr}});
             feed(engine, *model, 100);
             engine.zero_grad();
             feed(engine, *model, 2 + rank(), {.weight = 1 + 2 * rank()});
             feed(engine, *model, NAN, {.weight = 0});
             feed(engine, *model, 1);
             feed(engine, *model, 3 + 4 * rank());
             engine.record("Eval/accuracy", 0.5 + rank());
             if (rank() != 0) return;
             const bool alone = world_size() == 1;
             EXPECT_THAT(curves->values("train_loss"),
                         ElementsAre(alone ? 2 : 11.0 / 4, alone ? 2 : 3));
             EXPECT_EQ(curves->values("grad_norm").back(), engine.get_global_grad_norm());
             EXPECT_THAT(curves->by_name["Eval/accuracy"],
                         ElementsAre(::testing::FieldsAre("Eval/accuracy", 0.5,
                                                          2 * engine.train_batch_size(), 2)));
             EXPECT_EQ(curves->by_name.size(), 4);
           });
}

TEST(Monitors, GetTheNextRateTheLossScaleAndTheTimes) {
  const auto model = probe();
  const auto curves = std::make_shared<Curves>();
  Log log;
  Engine engine = Mode{.dtype = at::kHalf}.engine(
      model, {"wall_clock_breakdown=true", "fp16.loss_scale=8", "optimizer.params.lr=0.5"},
      {.scheduler = [](int64_t update) { return 1.0 / static_cast<double>(1 + update); },
       .log = log.sink(),
       .monitors = {curves}});
  feed(engine, *model, 1);
  EXPECT_THAT(log.text,
              ::testing::ContainsRegex("time \\(ms\\) \\| fwd: [0-9.]+ \\| bwd: .* step: "));
  EXPECT_EQ(curves->by_name.empty(), rank() != 0);
  if (rank() != 0) return;
  EXPECT_THAT(curves->values("lr"), ElementsAre(0.25));
  EXPECT_THAT(curves->values("loss_scale"), ElementsAre(8));
  for (const std::string phase :
       {"forward", "backward", "backward_inner", "backward_allreduce", "step"}) {
    EXPECT_THAT(curves->values("elapsed_time_ms_" + phase), ElementsAre(::testing::Gt(0))) << phase;
  }
}

TEST(Monitors, ThatThrowCostNeitherTheRunNorTheOthers) {
  const auto model = probe();
  const auto curves = std::make_shared<Curves>();
  Log log;
  Engine engine = Mode{}.engine(
      model, {}, {.log = log.sink(), .monitors = {std::make_shared<FailingMonitor>(), curves}});
  for (int step = 0; step < 3; ++step) feed(engine, *model, step);
  EXPECT_THAT(refusal([&] { engine.record("\xff", 1); }), HasSubstr("not UTF-8"));
  EXPECT_EQ(engine.global_steps(), 3);
  if (rank() != 0) return;
  EXPECT_THAT(curves->values("train_loss"), ElementsAre(0, 1, 2));
  EXPECT_THAT(log.text, HasSubstr("the cable is out"));
  EXPECT_EQ(log.text.find("cable"), log.text.rfind("cable"));
}

TEST(Monitors, WithAFolderThatCannotBeWrittenAreRefusedOnEveryRank) {
  const TemporaryFolder folder;  // Each rank names another, which is no disagreement.
  std::ofstream(folder.path() / "file") << "text";
  const std::string path = "csv_monitor.output_path=" + (folder.path() / "file").string();
  EXPECT_THAT(refusal<Error>([&] {
                Mode{}.engine(probe(), {"csv_monitor.enabled=true", path});
              }),
              HasSubstr("point csv_monitor.output_path at a writable folder"));
}

TEST(Monitors, OfAResumedRunKeepTheRowsAndTheTraceOfAnotherInTheSameFiles) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const auto run = [&](const char* checkpoints, double loss, int steps, int save_after) {
    const auto model = probe();
    Engine engine = Mode{}.engine(
        model, {"csv_monitor.enabled=true", "csv_monitor.output_path=" + folder.path().string(),
                "tessera.trace=" + (folder.path() / "traces/t.json").string()});
    engine.load_checkpoint(folder.path() / checkpoints);
    while (engine.global_steps() < steps) {
      feed(engine, *model, loss);
      if (engine.global_steps() != save_after) continue;
      engine.save_checkpoint(folder.path() / checkpoints, {.asynchronous = true});
    }
  };
  run("a", 1, 3, 1);
  run("b", 2, 4, 4);
  run("a", 3, 3, 0);  // It never saves, so the next attempt takes its place.
  run("a", 4, 2, 2);
  World::from_environment().barrier();
  std::ifstream rows(folder.path() / "DeepSpeedJobName/Train_Samples_train_loss.csv");
  std::string losses;
  for (std::string row; std::getline(rows, row);) losses += row.substr(row.find(',') + 1) + ' ';
  EXPECT_EQ(losses, "train_loss 1 2 2 2 2 4 ");
  const std::string trace = world_size() == 1 ? "traces/t" : c10::str("traces/t.rank", rank());
  for (const char* end : {".json", ".1.json", ".2.json", ".3.json"}) {
    EXPECT_GT(file_size(folder.path() / (trace + end)), 0);
  }
}

TEST(Monitors, OfARunThatBranchesOffKeepTheRowsOfTheRunThatWentOn) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  for (const int run : {1, 2}) {
    const auto model = probe();
    Engine engine = Mode{}.engine(
        model, {"csv_monitor.enabled=true", "csv_monitor.output_path=" + folder.path().string()});
    if (run == 2) engine.load_checkpoint(folder.path() / "saves", {.tag = "global_step1"});
    while (engine.global_steps() < 3) {
      feed(engine, *model, run);
      engine.save_checkpoint(folder.path() / "saves");
    }
  }
  std::ifstream rows(folder.path() / "DeepSpeedJobName/Train_Samples_train_loss.csv");
  std::string losses;
  for (std::string row; std::getline(rows, row);) losses += row.substr(row.find(',') + 1) + ' ';
  EXPECT_EQ(losses, "train_loss 1 1 1 2 2 ");
}

TEST(Log, HasOnlyTheOwnershipLineUnlessTheConfigAsks) {
  const auto printed = [](const std::vector<std::string>& settings, const LogSink& sink) {
    ::testing::internal::CaptureStdout();
    ::testing::internal::CaptureStderr();
    const auto model = probe();
    Engine engine =
        Engine::initialize(model, Mode{}.config(settings), {.device = at::kCPU, .log = sink});
    for (int step = 1; step <= 5; ++step) feed(engine, *model, step);
    const std::string errors = ::testing::internal::GetCapturedStderr();
    return errors + ::testing::internal::GetCapturedStdout();
  };
  EXPECT_THAT(printed({}, {}),
              ::testing::MatchesRegex(rank() == 0 ? "tessera: optimizer[^\n]*\n" : "^$"));
  Log log;
  EXPECT_EQ(printed({"steps_per_print=2", "optimizer.params.lr=0.5"}, log.sink()), "");
  EXPECT_THAT(log.text, ::testing::EndsWith("\nstep=2, skipped=0, loss=2, lr=[0.5], mom=[0.9]\n"
                                            "step=4, skipped=0, loss=4, lr=[0.5], mom=[0.9]\n"));
}

TEST(Trial, OverridesOneEngineReportsAndWritesNothingElse) {
  const TemporaryFolder reports;
  const TemporaryFolder output;
  setenv(kTrialVariable, reports.path().c_str(), 1);
  setenv(kTrialEngineVariable, "1", 1);
  setenv(kTrialOverridesVariable, "zero_optimization.stage=2", 1);
  EXPECT_EQ(Mode{}.engine(probe()).zero_optimization_stage(), 0);
  const auto model = probe();
  const auto curves = std::make_shared<Curves>();
  Log log;
  const std::string place = output.path() / "x";
  Engine engine = Mode{}.engine(
      model,
      {"tensorboard.enabled=true", "tensorboard.output_path=" + place, "tessera.trace=" + place},
      {.log = log.sink(), .monitors = {curves}});
  // Reading the config is no sign that the program follows the micro-batch size.
  EXPECT_TRUE(engine.config().contains("train_batch_size"));
  feed(engine, *model, 1, {.weight = 7});
  engine.save_checkpoint(place);
  engine.save_16bit_model(place);
  unsetenv(kTrialVariable);

  EXPECT_EQ(engine.zero_optimization_stage(), 2);
  EXPECT_THAT(log.text, HasSubstr("overrides zero_optimization.stage=2"));
  EXPECT_TRUE(std::filesystem::is_empty(output.path()));
  EXPECT_TRUE(curves->by_name.empty());
  const auto seen = monitor::TrialReader(reports.path(), world_size()).read();
  ASSERT_EQ(seen.size(), 3);
  EXPECT_THAT(std::get<monitor::TrialPlan>(seen[1].what).model,
              ::testing::FieldsAre(4, 4, 8, 0, 0));
  const auto& update = std::get<monitor::TrialUpdate>(seen[2].what);
  EXPECT_EQ(update.samples, engine.train_batch_size());
  EXPECT_EQ(update.first_batch_extent, 7);
  EXPECT_FALSE(update.read_micro_batch);
}

void expect_estimate_holds(const Mode& mode) {
  constexpr int64_t kEach = 1 << 15;
  const auto model = std::make_shared<Probe>(std::vector<int64_t>{kEach, kEach});
  Engine engine = mode.engine(model, {"tessera.unit_size=32768"});
  for (int micro_step = 0; micro_step < mode.accumulation; ++micro_step) {
    engine.backward(engine.forward([&] { return (model->weights[0] + model->weights[1]).mean(); }));
    engine.step();
  }
  const MemoryReport estimate{
      .use = config::estimate_memory(
          config::resolve(engine.config(), {.world_size = world_size()}).settings, 2 * kEach,
          world_size(), mode.place == Place::cpu ? MemoryTier::host : MemoryTier::device)};
  for (const MemoryKind kind : {MemoryKind::weights, MemoryKind::gradients, MemoryKind::masters,
                                MemoryKind::optimizer_state}) {
    for (const MemoryTier tier : {MemoryTier::device, MemoryTier::host, MemoryTier::nvme}) {
      EXPECT_EQ(estimate.of(kind, tier).bytes, engine.memory().of(kind, tier).peak_bytes)
          << "kind " << static_cast<int>(kind) << " on tier " << static_cast<int>(tier);
    }
  }
}

TEST(Estimate, IsWhatTheEngineHoldsOfEachKindOnEachTier) {
  for_each({.offloads = {Offload::none, Offload::cpu, Offload::nvme},
            .places = {Place::cpu, Place::late},
            .accumulations = {1, 2},
            .dtypes = {at::kFloat, at::kBFloat16}},
           expect_estimate_holds);
}

}  // namespace
}  // namespace tessera::testing
