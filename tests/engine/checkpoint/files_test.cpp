#include <optional>

#include "engine/files/weight_files.h"
#include "tests/engine/checkpoint/folders.h"
#include "tests/host/scratch.h"

namespace tessera::testing {
namespace {

class Files : public ::testing::Test {
 protected:
  TemporaryFolder folder = TemporaryFolder::shared();
  const fs::path root = folder.path() / "checkpoints";
  std::shared_ptr<Oddities> model = seeded<Oddities>(0);
  Engine engine = Mode{.stage = 3}.engine(model);
};

// F39
TEST_F(Files, ThatAreDamagedOrMissingAreNamedBeforeAnythingChanges) {
  train(engine, *model, 1);
  const fs::path saved = engine.save_checkpoint(root);
  train(engine, *model, 1);
  const StateDict before = engine.state_dict();
  const auto expect_refused = [&](const fs::path& file, const std::string& cause) {
    EXPECT_THAT(refusal<Error>([&] { engine.load_checkpoint(root); }),
                AllOf(HasSubstr(file.filename()), HasSubstr(cause)));
    EXPECT_TRUE(identical(engine.state_dict(), before));
    EXPECT_EQ(engine.global_steps(), 2);
  };
  const fs::path shard = saved / c10::str("rank", world_size() - 1, ".save1.safetensors");
  const std::string bytes = text_of(shard);
  for (const size_t place : {bytes.size() / 2, bytes.size() - 1}) {
    std::string flipped = bytes;
    flipped[place] ^= 1;
    rewrite(shard, flipped);
    expect_refused(shard, "is damaged in");
  }
  rewrite(shard, bytes.substr(0, bytes.size() - 1));
  expect_refused(shard, "bytes");
  on_rank_0([&] { fs::remove(shard); });
  expect_refused(shard, "No such file");
  rewrite(folder.path() / "elsewhere", bytes);
  on_rank_0([&] { fs::create_symlink(folder.path() / "elsewhere", shard); });
  expect_refused(shard, "a link out of");
  on_rank_0([&] { fs::rename(folder.path() / "elsewhere", shard); });

  const fs::path manifest = saved / "manifest.json";
  const std::string text = text_of(manifest);
  const auto replaced = [&](const std::string& from, const std::string& to) {
    return std::string(text).replace(text.find(from), from.size(), to);
  };
  rewrite(manifest, replaced("\"global_steps\":1", "\"global_steps\":7"));
  expect_refused(manifest, "does not match its checksum");
  rewrite(manifest, replaced("\"version\":1", "\"version\":3"));
  expect_refused(manifest, "format version 3, and this release reads up to 2");
  rewrite(manifest, "{}");
  expect_refused(manifest, "is not a manifest");
  rewrite(manifest, replaced("}\n", "}\r\n"));
  rewrite(root / "latest", "../checkpoints/global_step1");
  expect_refused("latest", "is no tag");
  rewrite(root / "latest", "\xef\xbb\xbfglobal_step1\r\n");
  EXPECT_EQ(engine.load_checkpoint(root)->path, saved);
  EXPECT_EQ(engine.global_steps(), 1);
}

TEST_F(Files, HoldAClientStateThatIsLargerThanAConfigFileMayBe) {
  const std::vector losses(30'000, 0.5);
  engine.save_checkpoint(root, {.client_state = Config().set("losses", losses)});
  EXPECT_EQ(engine.load_checkpoint(root)->client_state.get<std::vector<double>>("losses"), losses);
}

TEST_F(Files, AreKeptToTheLastFewAndNeverTouchOthers) {
  EXPECT_FALSE(engine.load_checkpoint(root));
  engine.save_checkpoint(root, {.tag = "z"});
  rewrite(root / "z" / "notes.txt", "mine");
  for (const char* tag : {"b", "a", "b"})
    engine.save_checkpoint(root, {.tag = tag, .keep_last = 2});
  EXPECT_THAT(names_in(root), ElementsAre("a", "b", "latest", "z"));
  EXPECT_THAT(names_in(root / "z"), ElementsAre("notes.txt"));
  EXPECT_EQ(names_in(root / "b").size(), world_size() + 1);
  on_rank_0([&] {
    for (const char* copy : {"copy", "half_copied"}) fs::copy(root / "a", root / copy);
    fs::remove(root / "half_copied" / "manifest.json");
  });
  engine.save_checkpoint(root, {.tag = "best", .save_latest = false, .keep_last = 1});
  EXPECT_EQ(engine.load_checkpoint(root)->path, root / "b");
  engine.save_checkpoint(root, {.tag = "c", .keep_last = 1});
  EXPECT_THAT(names_in(root), ElementsAre("best", "c", "copy", "half_copied", "latest", "z"));
  EXPECT_EQ(names_in(root / "half_copied").size(), world_size());
  EXPECT_THAT(refusal([&] { engine.save_checkpoint(root, {.tag = "../x"}); }),
              HasSubstr("no plain name"));
  EXPECT_THAT(refusal<FileError>([&] { engine.load_checkpoint(root, {.tag = "a"}); }),
              HasSubstr("a/manifest.json"));
}

TEST_F(Files, SurviveAFullDiskOnOneRankWhoseFailureReachesEveryCaller) {
  engine.save_checkpoint(root, {.tag = "same"});
  train(engine, *model, 1);
  std::optional<test::FullDisk> full;
  if (rank() == world_size() - 1) full.emplace(20'000);
  const std::string at_once =
      refusal<FileError>([&] { engine.save_checkpoint(root, {.tag = "same"}); });
  engine.save_checkpoint(root, {.tag = "same", .asynchronous = true});
  const std::string later = refusal<FileError>([&] { engine.wait_for_checkpoint(); });
  engine.save_checkpoint(root, {.tag = "same", .asynchronous = true});
  const std::string in_a_step = refusal<FileError>([&] { train(engine, *model, 100'000); });
  full.reset();
  EXPECT_EQ(engine.step(), StepResult::applied);
  engine.wait_for_checkpoint();  // No rank is told twice.
  for (const std::string& message : {at_once, later, in_a_step}) {
    EXPECT_THAT(message, AllOf(HasSubstr("earlier ones are intact"), HasSubstr(".safetensors")));
  }
  engine.load_checkpoint(root);
  EXPECT_TRUE(same_weights(engine.state_dict(), *seeded<Oddities>(0), 0));
  EXPECT_EQ(names_in(root / "same").size(), world_size() + 1);
}

TEST_F(Files, ThatFailToBeSavedStopTheUpdateAlsoOnARankThatKnowsAlready) {
  SKIP_UNLESS(world_size() > 1);
  std::optional<test::FullDisk> full;
  if (rank() == 1) full.emplace(20'000);
  engine.save_checkpoint(root, {.asynchronous = true});
  if (rank() == 0) refusal<FileError>([&] { engine.wait_for_checkpoint(); });
  const std::string in_a_step = refusal<Error>([&] { train(engine, *model, 100'000); });
  full.reset();
  EXPECT_THAT(in_a_step, HasSubstr("earlier ones are intact"));
  const auto steps = static_cast<double>(engine.global_steps());
  EXPECT_EQ(engine.world().all_reduce(steps, ReduceOp::mean), steps);
  EXPECT_EQ(engine.step(), StepResult::applied);
}

// F44
TEST_F(Files, AreSavedByEveryRankOrByNone) {
  SKIP_UNLESS(world_size() > 1);
  for_each({}, [&](const Mode& mode) {
    for (const bool asynchronous : {false, true}) {
      const auto net = seeded<Mlp>(0);
      Engine saving = mode.engine(net);
      const std::string message = refusal<PeerError>([&] {
        if (rank() == 0) saving.save_checkpoint(root, {.asynchronous = asynchronous});
        train(saving, *net, 1);
      });
      EXPECT_THAT(message, AllOf(HasSubstr("rank 0 is at Engine::save_checkpoint"),
                                 HasSubstr("every rank must make")));
    }
  });
  EXPECT_FALSE(fs::exists(root));
  EXPECT_THAT(
      refusal<PeerError>([&] { engine.save_checkpoint(root, {.tag = c10::str("r", rank())}); }),
      HasSubstr("\"r1\""));
}

// F40
TEST_F(Files, HoldEveryTensorWholeAndSoDoTheirExports) {
  train(engine, *model, 2);
  const StateDict weights = engine.state_dict();
  engine.save_checkpoint(root);
  engine.save_16bit_model(folder.path() / "live");
  engine.save_16bit_model(folder.path() / "narrow.safetensors", at::kBFloat16);
  on_rank_0([&] { export_weights(root, folder.path() / "export.safetensors"); });
  EXPECT_EQ(files::WeightFiles(folder.path() / "narrow.safetensors").find("frozen.weight")->dtype,
            "BF16");
  for (const char* source :
       {"checkpoints", "checkpoints/global_step2", "live", "export.safetensors"}) {
    for_each({.stages = {1, 3}, .offloads = {Offload::none, Offload::nvme}}, [&](const Mode& mode) {
      Engine other = mode.engine(seeded<Oddities>(1));
      other.load_weights(folder.path() / source);
      EXPECT_TRUE(identical(other.state_dict(), weights)) << source;
      EXPECT_EQ(other.global_steps(), 0);
    });
  }
}

TEST_F(Files, AreNeverReplacedByAnExport) {
  for (const char* tag : {"old", "new"}) engine.save_checkpoint(root, {.tag = tag});
  for (const char* name : {"latest", "new/manifest.json", "old/rank0.save1.safetensors"}) {
    EXPECT_THAT(refusal<FileError>([&] { export_weights(root, root / name); }),
                HasSubstr("is a part of the checkpoint"));
  }
  EXPECT_THAT(
      refusal<Error>([&] { engine.save_16bit_model(root / "old/rank0.save1.safetensors"); }),
      HasSubstr("is a part of the checkpoint"));
  on_rank_0([&] { fs::remove(root / "latest"); });
  EXPECT_THROW(export_weights(root / "old", root / "latest"), FileError);
}

TEST_F(Files, PassTheirPermissionsOnToTheirSuccessorsAndExports) {
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  engine.save_checkpoint(root, {.tag = "a"});
  engine.save_16bit_model(root / "live.safetensors");
  const auto for_each_file = [&](const std::function<void(const fs::path&)>& visit) {
    on_rank_0([&] {
      for (const auto& entry : fs::recursive_directory_iterator(root)) {
        if (entry.is_regular_file()) visit(entry);
      }
    });
  };
  for_each_file([](const fs::path& file) { fs::permissions(file, kPrivate); });
  for (const char* tag : {"a", "b"}) engine.save_checkpoint(root, {.tag = tag});
  engine.save_16bit_model(root / "live.safetensors");
  on_rank_0([&] { export_weights(root, root / "export.safetensors"); });
  for_each_file(
      [&](const fs::path& file) { EXPECT_EQ(fs::status(file).permissions(), kPrivate) << file; });
}

TEST_F(Files, OfAModelLoadBesideDeepSpeedsLatestButNotInPlaceOfADamagedCheckpoint) {
  engine.save_16bit_model(root);
  rewrite(root / "latest", "global_step500");
  Engine other = Mode().engine(seeded<Oddities>(1));
  other.load_weights(root);
  EXPECT_TRUE(identical(other.state_dict(), engine.state_dict()));
  const fs::path saved = engine.save_checkpoint(root);
  on_rank_0([&] { fs::remove(saved / "manifest.json"); });
  EXPECT_THAT(refusal<FileError>([&] { other.load_weights(root); }), HasSubstr("manifest.json"));
}

TEST_F(Files, KeepTheMasterOfAWeightThatWasFrozenBeforeItTrained) {
  for_each({.stages = {1, 3}, .dtypes = {at::kBFloat16}}, [&](const Mode& mode) {
    const StateDict exact = engine.state_dict();
    engine.save_16bit_model(root / "fp32");
    Engine first = mode.engine(seeded<Oddities>(1));
    first.load_weights(root / "fp32");
    first.freeze({"wide"});
    first.save_checkpoint(root);
    Engine resumed = mode.engine(seeded<Oddities>(2));
    resumed.load_checkpoint(root);
    EXPECT_TRUE(near(resumed.get_parameter("wide.weight"), exact["wide.weight"], 0));
  });
}

TEST_F(Files, CanLeaveOutFrozenWeightsButNotThoseThatHaveTrained) {
  train(engine, *model, 1);
  engine.freeze({"wide"});
  engine.save_checkpoint(root, {.exclude_frozen_parameters = true});
  const auto other = seeded<Oddities>(1);
  Engine resumed = Mode().engine(other);
  EXPECT_THAT(resumed.load_checkpoint(root)->excluded, ElementsAre("frozen.weight", "frozen.bias"));
  EXPECT_TRUE(near(other->frozen->weight, seeded<Oddities>(1)->frozen->weight, 0));
  EXPECT_TRUE(near(other->wide->weight, engine.get_parameter("wide.weight"), 0));
  on_rank_0([&] {
    EXPECT_THAT(export_weights(root, folder.path() / "w.safetensors"),
                ElementsAre("frozen.weight", "frozen.bias"));
  });
}

TEST_F(Files, LoadInPartWhereTheRunHasChanged) {
  train(engine, *model, 2);
  engine.save_checkpoint(root);
  Log log;
  Engine sgd = Mode().engine(seeded<Oddities>(1), {"optimizer={type: 'SGD', params: {lr: 0.5}}"});
  EXPECT_THAT(refusal<FileError>([&] { sgd.load_checkpoint(root); }),
              HasSubstr("set load_optimizer_states to false"));
  sgd.load_checkpoint(root, {.load_module_only = true});
  EXPECT_EQ(sgd.global_steps(), 0);
  sgd.load_checkpoint(root, {.load_optimizer_states = false, .load_lr_scheduler_states = false});
  EXPECT_EQ(sgd.global_steps(), 2);
  EXPECT_THAT(sgd.get_lr(), ElementsAre(0.5));
  EXPECT_TRUE(identical(sgd.state_dict(), engine.state_dict()));

  const auto grown = seeded<Oddities>(1);
  grown->register_parameter("extra", at::ones({3}));
  Engine faster = Mode{.stage = 2}.engine(grown, {"optimizer.params.lr=0.1"}, {.log = log.sink()});
  EXPECT_THAT(refusal<FileError>([&] { faster.load_checkpoint(root); }),
              HasSubstr("lacks 1 ('extra')"));
  EXPECT_THAT(faster.load_checkpoint(root, {.load_module_strict = false})->missing,
              ElementsAre("extra"));
  EXPECT_THAT(log.text, HasSubstr("the rate 0.1 instead of 0.001"));
  EXPECT_TRUE(identical(faster.get_optimizer_state("transposed"),
                        engine.get_optimizer_state("transposed")));
}

TEST_F(Files, OfARunThatAddedAGroupLeaveANewHeadInItsOwn) {
  engine.add_parameter_group({.match = {"wide"}});
  engine.save_checkpoint(root);
  const auto grown = seeded<Oddities>(1);
  grown->register_parameter("extra", at::ones({3}));
  Engine other = Mode().engine(grown);
  other.load_checkpoint(root, {.load_module_strict = false});
  for (const ParameterInfo& row : other.parameter_table()) {
    EXPECT_EQ(row.optimizer, "") << row.name;
    EXPECT_EQ(row.group, row.name.starts_with("wide") ? 1 : 0) << row.name;
  }
}

TEST_F(Files, TakeARunBackToItsBatchSizeAndBoundary) {
  engine.set_gradient_accumulation_boundary(false);
  engine.save_checkpoint(root);
  engine.set_gradient_accumulation_boundary(std::nullopt);
  engine.set_train_micro_batch_size(9);
  engine.load_checkpoint(root);
  EXPECT_EQ(engine.train_micro_batch_size_per_gpu(), 4);
  EXPECT_FALSE(engine.is_gradient_accumulation_boundary());
}

TEST(APretrainedTrunk, GoesInFrozenUnderANewHead) {
  const TemporaryFolder folder = TemporaryFolder::shared();
  const std::vector<int64_t> widths{1100, 1000, 3};
  Mode().engine(seeded<Mlp>(3, widths)).save_16bit_model(folder.path());
  for_each({.stages = {1, 3}, .dtypes = {at::kBFloat16}}, [&](const Mode& mode) {
    const auto model = build_deferred([] {
      auto net = std::make_shared<torch::nn::Module>();
      net->register_module("trunk", torch::nn::Linear(1100, 1000));
      net->register_module("head", torch::nn::Linear(1000, 2));
      return net;
    });
    Engine engine = mode.engine(model, {"tessera.freeze=[{match: ['trunk']}]"});
    EXPECT_THAT(
        refusal<FileError>([&] {
          engine.load_weights(folder.path(), {.strict = false, .prefixes = {{"1.", "head."}}});
        }),
        HasSubstr("\"head.weight\" in the shape [3, 1000] and the model in [2, 1000]"));
    const LoadReport report =
        engine.load_weights(folder.path(), {.strict = false, .prefixes = {{"0.", "trunk."}}});
    EXPECT_THAT(report.missing, ElementsAre("head.weight", "head.bias"));
    EXPECT_THAT(report.unexpected, ElementsAre("1.bias", "1.weight"));
    EXPECT_TRUE(near(engine.get_parameter("trunk.weight"),
                     seeded<Mlp>(3, widths)->layers[0]->weight.to(at::kBFloat16), 0));
    EXPECT_EQ(engine.memory().of(MemoryKind::masters).bytes, 0);
  });
}

}  // namespace
}  // namespace tessera::testing
