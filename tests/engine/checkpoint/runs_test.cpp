// Several runs, or several lives of one, in one folder.

#include "engine/checkpoint/format.h"
#include "tests/engine/checkpoint/folders.h"

namespace tessera::testing {
namespace {

class AFolderOfRuns : public ::testing::Test {
 protected:
  /// Each of its steps lowers its weight by `rate`, which tells the runs apart.
  Engine start(int rate = 1) {
    return Mode{.stage = 2}.engine(std::make_shared<Probe>(std::vector<int64_t>{1}),
                                   {c10::str("optimizer={type: 'SGD', params: {lr: ", rate, "}}")},
                                   {.log = log.sink()});
  }
  Engine resume(const std::string& tag = "") {
    Engine engine = start();
    EXPECT_TRUE(engine.load_checkpoint(root, {.tag = tag}));
    return engine;
  }
  /// Saves after each step.
  void go_on(Engine&& engine, int steps, const SaveOptions& options = {}) const {
    go_on(engine, steps, options);
  }
  void go_on(Engine& engine, int steps, const SaveOptions& options = {}) const {
    for (int i = 0; i < steps; ++i) {
      engine.backward(dynamic_cast<Probe&>(*engine.module()).loss({at::ones({1})}));
      engine.step();
      engine.save_checkpoint(root, options);
    }
    engine.wait_for_checkpoint();
  }
  float weight_in(const std::string& tag) { return resume(tag).get_parameter("p0").item<float>(); }
  /// As a release that recorded none wrote them.
  void strip_lineages() const {
    on_rank_0([&] {
      for (const auto& entry : fs::directory_iterator(root)) {
        if (!entry.is_directory()) continue;
        auto manifest = checkpoints::Json::parse(text_of(entry.path() / "manifest.json"));
        for (const char* key : {"checksum", "lineage"}) manifest.erase(key);
        std::ofstream(entry.path() / "manifest.json") << checkpoints::seal(manifest);
      }
    });
  }

  TemporaryFolder folder = TemporaryFolder::shared();
  const fs::path root = folder.path() / "checkpoints";
  Log log;
};

TEST_F(AFolderOfRuns, ThatHasLostLatestResumesFromItsNewestAndPrunesAcrossResumes) {
  Engine first = start();
  go_on(first, 3);
  first.save_checkpoint(root, {.tag = "best", .save_latest = false});
  on_rank_0([&] { fs::remove(root / "latest"); });
  Engine resumed = resume();
  EXPECT_EQ(resumed.global_steps(), 3);
  EXPECT_THAT(log.text, HasSubstr("has no file latest"));
  go_on(resumed, 1);
  go_on(resume(), 1, {.keep_last = 2});
  EXPECT_THAT(names_in(root), ElementsAre("best", "global_step4", "global_step5", "latest"));
  EXPECT_THAT(log.text, Not(HasSubstr("neither wrote")));
}

TEST_F(AFolderOfRuns, NeverLoadsAsEmptyUnlessOnlyAKilledSaveIsThere) {
  const auto refused = [&](const fs::path& path) {
    return refusal<FileError>([&] { start().load_checkpoint(path); });
  };
  go_on(start(), 1, {.tag = "best", .save_latest = false});
  EXPECT_THAT(refused(root), AllOf(HasSubstr("it holds 'best'"), HasSubstr("as the tag")));
  EXPECT_THAT(refused(root / "best/manifest.json"), HasSubstr("is a file"));
  on_rank_0([&] { fs::remove(root / "best/manifest.json"); });
  EXPECT_THAT(refused(root), HasSubstr("it holds 'best'"));
  EXPECT_THAT(refused(root / "best"), HasSubstr("manifest.json"));
  EXPECT_THAT(refusal<FileError>([&] { start().save_checkpoint(root, {.tag = "best"}); }),
              HasSubstr("holds a part of a checkpoint"));
  rewrite(root / "best/tessera-unfinished", "");
  EXPECT_FALSE(start().load_checkpoint(root));
}

TEST_F(AFolderOfRuns, KeepsTheFirstRunWhenASecondNeverLoads) {
  go_on(start(), 2);
  Engine second = start(10);
  go_on(second, 1, {.keep_last = 1, .asynchronous = true});
  EXPECT_THAT(log.text, AllOf(HasSubstr("this one is saved as global_step1.2"),
                              HasSubstr("latest named 'global_step2'")));
  EXPECT_EQ(second.save_checkpoint(root), root / "global_step1.2");
  for (const bool asynchronous : {false, true}) {
    EXPECT_THAT(refusal<FileError>([&] {
                  second.save_checkpoint(root,
                                         {.tag = "global_step1", .asynchronous = asynchronous});
                }),
                AllOf(HasSubstr("neither wrote nor resumed from"), HasSubstr("another tag")));
  }
  go_on(second, 2, {.keep_last = 1});
  EXPECT_THAT(names_in(root),
              ElementsAre("global_step1", "global_step2", "global_step3", "latest"));
  EXPECT_EQ(weight_in("global_step1"), 0);
  EXPECT_EQ(weight_in("global_step2"), -1);
  EXPECT_EQ(weight_in(""), -29);
}

TEST_F(AFolderOfRuns, KeepsWhatARunOnlyTookItsWeightsFrom) {
  go_on(start(), 1, {.tag = "pretrained"});
  Engine tuned = start();
  tuned.load_weights(root);
  tuned.load_checkpoint(root, {.load_module_only = true});
  go_on(tuned, 2, {.keep_last = 1});
  EXPECT_THAT(names_in(root), ElementsAre("global_step2", "latest", "pretrained"));
}

TEST_F(AFolderOfRuns, KeepsWhatFollowedTheCheckpointThatANewRunWentBackTo) {
  go_on(start(), 3);
  rewrite(root / "latest", "global_step1");
  go_on(resume(), 1, {.keep_last = 1});
  go_on(resume(), 1, {.keep_last = 1});
  EXPECT_THAT(names_in(root),
              ElementsAre("global_step2", "global_step3", "global_step3.2", "latest"));
}

TEST_F(AFolderOfRuns, KeepsWhatTheSavedRunWritesAfterAnotherHasBranchedOff) {
  Engine trunk = start();
  go_on(trunk, 1);
  Engine branch = resume();
  go_on(trunk, 1, {.tag = "trunk"});
  go_on(branch, 1, {.tag = "branch", .keep_last = 1});
  go_on(trunk, 1, {.tag = "trunk", .keep_last = 1});
  EXPECT_THAT(names_in(root), ElementsAre("branch", "latest", "trunk"));
}

TEST_F(AFolderOfRuns, LetsAnInterruptedRunReplaceWhatItSavedAfterItsLatest) {
  Engine first = start();
  go_on(first, 1);
  go_on(first, 1, {.tag = "best", .save_latest = false});
  go_on(first, 1);
  // As a kill between the manifest and `latest` leaves it.
  rewrite(root / "latest", "global_step1");
  rewrite(root / "global_step3/tessera-unfinished", "");
  for (int life = 0; life < 2; ++life) go_on(resume(), 1, {.tag = "best", .save_latest = false});
  go_on(resume(), 2, {.keep_last = 1});
  // The second life cannot tell the first from a sibling.
  EXPECT_THAT(names_in(root), ElementsAre("best", "best.2", "global_step3", "latest"));
}

TEST_F(AFolderOfRuns, KeepsTheSideSavesOfTwoRunsThatResumedFromOneCheckpoint) {
  go_on(start(), 1);
  for (const int steps : {1, 2}) {
    Engine sibling = resume();
    go_on(sibling, steps, {.save_latest = false});
    sibling.save_checkpoint(root, {.tag = "result", .save_latest = false});
  }
  EXPECT_THAT(names_in(root), ElementsAre("global_step1", "global_step2", "global_step2.2",
                                          "global_step3", "latest", "result", "result.2"));
  EXPECT_EQ(weight_in("result.2"), -1);
  EXPECT_EQ(weight_in("result"), -2);
}

TEST_F(AFolderOfRuns, LetsALoopOfLastAndBestGoOnFromItsLast) {
  for (int life = 0; life < 3; ++life) {
    Engine engine = life == 0 ? start() : resume("last");
    go_on(engine, 1, {.tag = "last"});
    engine.save_checkpoint(root, {.tag = "best"});
  }
  EXPECT_THAT(names_in(root), ElementsAre("best", "last", "latest"));
  EXPECT_EQ(weight_in("best"), -2);
}

TEST_F(AFolderOfRuns, WithoutLineagesGivesAResumedRunThoseThatLeadUpToIt) {
  go_on(start(), 9, {.keep_last = 1});
  Engine second = start();
  go_on(second, 2);
  go_on(second, 1, {.tag = "best", .save_latest = false});
  strip_lineages();
  EXPECT_EQ(start().save_checkpoint(root, {.save_latest = false, .keep_last = 1}),
            root / "global_step0");
  go_on(resume(), 1);
  go_on(resume(), 1, {.tag = "best", .save_latest = false, .keep_last = 1});
  EXPECT_THAT(names_in(root),
              ElementsAre("best", "global_step0", "global_step3", "global_step9", "latest"));
}

TEST_F(AFolderOfRuns, ThatTheRanksDoNotShareIsFoundOutByTheLoadAtTheStart) {
  SKIP_UNLESS(world_size() > 1);
  Engine engine = start();
  const fs::path own = folder.path() / c10::str("machine", rank());
  const auto expect_refused = [&] {
    EXPECT_THAT(refusal<FileError>([&] { engine.load_checkpoint(own / "run"); }),
                AllOf(HasSubstr("rank 1 does not share"), HasSubstr("all machines share")));
  };
  expect_refused();
  EXPECT_THAT(names_in(folder.path()), ElementsAre());
  fs::create_directories(own / "run");
  expect_refused();
  go_on(engine, 1);
  const auto copy = [&] { fs::copy(root, own / "run", fs::copy_options::recursive); };
  on_rank_0(copy);
  expect_refused();
  if (rank() != 0) copy();
  EXPECT_TRUE(engine.load_checkpoint(own / "run"));
  EXPECT_THAT(log.text, HasSubstr("each rank loads from its own copy"));
  fs::create_directory_symlink(folder.path(), own / "link");
  EXPECT_FALSE(engine.load_checkpoint(own / "link/new/run/"));
}

}  // namespace
}  // namespace tessera::testing
