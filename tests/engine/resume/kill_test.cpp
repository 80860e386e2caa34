#include <dlfcn.h>

#include <random>

#include "tests/engine/harness/forked.h"

namespace {

/// This process dies at the call to the file system that takes this to 0.
std::atomic<int> calls_to_live = -1;

template <class... Arguments>
int mortal_call(const char* name, Arguments... arguments) {
  if (--calls_to_live == 0) raise(SIGKILL);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// These stand in front of the C library's, for the library under test too.
#pragma GCC visibility push(default)
extern "C" int fsync(int file) { return mortal_call("fsync", file); }
extern "C" int rename(const char* from, const char* to) noexcept {
  return mortal_call("rename", from, to);
}
extern "C" int remove(const char* path) noexcept { return mortal_call("remove", path); }
#pragma GCC visibility pop

namespace tessera::testing {
namespace {

constexpr int kKilled = 128 + SIGKILL;

/// A run whose every weight is one minus its number of steps.
class Kills : public ::testing::Test {
 protected:
  static constexpr int64_t kNumel = 300'000;

  /// Resumes, checks that nothing published is lost, and then saves after each of `steps` steps.
  void live(const World& world, int64_t steps, const std::function<SaveOptions()>& prepare) const {
    const auto model = std::make_shared<Probe>(std::vector<int64_t>{kNumel});
    Engine engine = Mode{.stage = 2}.engine(model, {"optimizer={type: 'SGD', params: {lr: 1}}"},
                                            {.world = world});
    engine.load_checkpoint(folder.path());
    ASSERT_GE(engine.global_steps(), progress->published);
    ASSERT_TRUE(near(engine.get_parameter("p0"), at::full({kNumel}, 1 - engine.global_steps()), 0));
    world.barrier();
    progress->resumed = true;
    for (int64_t i = 0; i < steps; ++i) {
      engine.backward(model->loss({at::ones({kNumel})}));
      engine.step();
      engine.save_checkpoint(folder.path(), prepare());
      engine.wait_for_checkpoint();
      progress->published = engine.global_steps();
    }
  }

  /// A save after the kills must clear up after them.
  void expect_a_tidy_end() const {
    const Forks last(
        2, [&](const World& world) { live(world, 1, [] { return SaveOptions{.keep_last = 1}; }); });
    EXPECT_THAT(last.wait(), ElementsAre(0, 0));
    // Two shards, their manifest, and `latest`.
    int files = 0;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
      files += entry.is_directory() ? 0 : 1;
    }
    EXPECT_EQ(files, 4);
  }

  struct Progress {
    std::atomic<int64_t> published;
    std::atomic<bool> resumed;
  };
  TemporaryFolder folder;
  std::shared_ptr<Progress> progress = shared_with_forks<Progress>();
};

// F39
TEST_F(Kills, AtEachCallOfASaveLoseNoCheckpoint) {
  for (const std::string tag : {"", "same"}) {
    for (const int victim : {0, 1}) {
      int call = 0;
      for (bool died = true; died;) {
        ++call;
        const std::vector<int> statuses = Forks(2, [&](const World& world) {
                                            live(world, 1, [&] {
                                              if (world.rank() == victim) calls_to_live = call;
                                              return SaveOptions{.tag = tag, .keep_last = 1};
                                            });
                                          }).wait();
        died = statuses[victim] == kKilled;
        ASSERT_THAT(statuses, ::testing::Each(::testing::AnyOf(0, kKilled, Forks::kLostAPeer)));
      }
      EXPECT_GT(call, victim == 0 ? 9 : 3);
    }
  }
  expect_a_tidy_end();
}

// TESSERA_KILLS=200 makes it a soak.
TEST_F(Kills, AtRandomMomentsLoseNoCheckpoint) {
  const char* asked = std::getenv("TESSERA_KILLS");
  std::mt19937 random(1);
  for (int kills = asked != nullptr ? std::atoi(asked) : 10; kills > 0; --kills) {
    progress->resumed = false;
    const SaveOptions options{
        .tag = random() % 2 == 0 ? "" : "same", .keep_last = 1, .asynchronous = random() % 2 == 0};
    const Forks run(2, [&](const World& world) {
      live(world, INT64_MAX, [&] { return SaveOptions(options); });
    });
    for (int waits = 0; !progress->resumed && waits < 60'000; ++waits) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 150'000));
    run.kill_rank(static_cast<int>(random() % 2));
    ASSERT_THAT(run.wait(), ::testing::UnorderedElementsAre(kKilled, Forks::kLostAPeer));
  }
  EXPECT_GT(progress->published, 0);
  expect_a_tidy_end();
}

}  // namespace
}  // namespace tessera::testing
