// Repeats the runs that oracle.py has recorded. `./dev models` names a folder of its own runs in
// TESSERA_RUNS, and gets the trained weights back there.

#include "tests/exported/support.h"

namespace tessera::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordedSteps = 4;

fs::path beside(fs::path run, const char* extension) { return run.replace_extension(extension); }

/// Returns the widest gap in a loss.
double follow(const fs::path& run, const Mode& mode, const ExportedOptions& given = {}) {
  ExportedOptions options = given;
  if (exists(beside(run, ".eval.pt2"))) options.evaluation = beside(run, ".eval.pt2");
  const auto model =
      load_exported(beside(run, exists(beside(run, ".pt")) ? ".pt" : ".pt2"), options);
  const auto recorded = [&](const std::string& name) { return read_tensors(run, name)[""]; };
  Engine engine =
      mode.engine(model, {c10::str("optimizer.params.lr=", recorded("rate").item<double>())});
  const double tolerance = engine.dtype() == at::kDouble ? 1e-12 : 1e-5;
  double widest = 0;
  const auto run_on = [&](const std::string& batch, const at::Tensor& expected) {
    at::Tensor loss =
        engine.forward([&] { return model->forward(read_tensors(run, batch).values())[0]; });
    EXPECT_TRUE(near(loss, expected, tolerance)) << "in the loss of " << batch;
    widest = std::max(widest, std::abs(loss.item<double>() - expected.item<double>()));
    return loss;
  };
  for (int step = 0; step < kRecordedSteps; ++step) {
    torch::manual_seed((step * world_size()) + rank());
    engine.backward(run_on(c10::str("batch.", step, ".", rank(), "."),
                           recorded(c10::str("losses.", step))[rank()]));
    engine.step();
  }
  model->eval();
  const at::NoGradGuard no_grad;
  run_on("held_out.", recorded("evaluation"));

  const TemporaryFolder folder = TemporaryFolder::shared();
  const fs::path saved = std::getenv("TESSERA_RUNS") != nullptr
                             ? beside(run, ".safetensors")
                             : folder.path() / "model.safetensors";
  engine.save_16bit_model(saved);
  const StateDict ours = read_tensors(saved);
  const StateDict theirs = read_tensors(run, "state.");
  EXPECT_EQ(ours.keys(), theirs.keys());
  // Adam turns the rounding of a tiny gradient into a step.
  for (const auto& item : theirs) {
    EXPECT_TRUE(near(ours[item.key()], item.value(), 30 * tolerance)) << "in " << item.key();
  }
  engine.world().barrier();
  return engine.world().all_reduce(widest, ReduceOp::max);
}

std::vector<fs::path> runs_in(const fs::path& folder) {
  std::vector<fs::path> runs;
  for (const fs::path& each : fs::directory_iterator(folder)) {
    if (each.extension() == ".run") runs.push_back(each);
  }
  std::ranges::sort(runs);
  EXPECT_FALSE(runs.empty());
  return runs;
}

TEST(AnExport, FollowsPython) {
  const char* others = std::getenv("TESSERA_RUNS");
  for (const fs::path& run : runs_in(others != nullptr ? others : exported_file())) {
    SCOPED_TRACE(run);
    for_each({.stages = {0, 3}}, [&](const Mode& mode) {
      const double gap = follow(run, mode);
      if (rank() == 0) std::printf("%s at stage %d: %.1e\n", run.stem().c_str(), mode.stage, gap);
    });
  }
}

TEST(AnExport, MovesToTheEnginesDevice) {
  // Which kernel draws attention's dropout, or runs an LSTM, depends on the device.
  for (const char* run : {"convolutional.run", "fp64.run", "branching.run"}) {
    SCOPED_TRACE(run);
    for_each({.stages = {2, 3}, .offloads = {Offload::cpu}, .places = {Place::late}},
             [&](const Mode& mode) { follow(exported_file(run), mode); });
  }
  for_each({.stages = {3}, .places = {Place::late}}, [](const Mode& mode) {
    for (const auto& [name, inputs] : {std::pair("language.pt2", std::vector{some_tokens()}),
                                       std::pair("scripted.pt", some_signals())}) {
      const auto model = load_small(name);
      model->eval();
      const at::Tensor expected = model->forward(inputs)[0];
      Engine engine = mode.engine(model);
      const at::Tensor result = engine.forward([&, x = inputs] { return model->forward(x)[0]; });
      EXPECT_EQ(result.device(), engine.device());
      EXPECT_TRUE(near(result, expected)) << name;
    }
  });
}

TEST(AnExport, FollowsPythonWithModulesRecomputed) {
  for_each({.stages = {0, 3}}, [](const Mode& mode) {
    follow(exported_file("language_loss.run"), mode, {.recompute = {"blocks.*"}});
    follow(exported_file("convolutional.run"), mode, {.recompute = {"body"}});
  });
}

}  // namespace
}  // namespace tessera::testing
