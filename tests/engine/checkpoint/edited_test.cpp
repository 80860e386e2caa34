// Manifests that pass their checksum, yet say what no save would have.

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "tests/engine/harness/reference.h"

namespace tessera::testing {
namespace {

using Manifest = nlohmann::json;

/// Has every kind of state. It was saved inside a window, and has trained on since.
class AnEditedManifest : public ::testing::Test {
 protected:
  explicit AnEditedManifest(
      const std::string& setting =
          "tessera.optimizers.lamb={match: ['p1'], optimizer: {type: 'Lamb'}}")
      : engine(Mode{.accumulation = 2, .dtype = at::kHalf}.engine(model, {setting})) {}

  void SetUp() override {
    SKIP_UNLESS(world_size() == 1);
    engine.register_state("order", {[] {
                                      return StateDict({{"next", at::ones({2})}});
                                    },
                                    [](const StateDict& /*saved*/) {}});
    engine.add_parameter_group({.match = {"p2"}});
    engine.freeze({"p2"}, {.until_update = 9});
    engine.set_train_micro_batch_size(2);
    run(3);
    file = engine.save_checkpoint(folder.path(), {.tag = "edited"}) / "manifest.json";
    original = Manifest::parse(std::ifstream(file));
    original.erase("checksum");
    run(1);
    engine.save_checkpoint(folder.path());
    weights = engine.state_dict();
  }

  void run(int micro_batches) {
    for (int i = 0; i < micro_batches; ++i) {
      engine.backward(model->loss({at::ones({3}), at::ones({3})}));
      engine.step();
    }
  }

  /// Whether it is refused with `value` at `place`, which must leave the engine as it was.
  bool refuses(const std::string& place, const Manifest& value) {
    SCOPED_TRACE(c10::str(place, " = ", value.dump()));
    Manifest edited = original;
    edited.at(Manifest::json_pointer(place)) = value;
    const std::string rest = "\"," + edited.dump().substr(1) + "\n";
    std::ofstream(file) << R"({"checksum":")" << std::hex << std::setfill('0') << std::setw(16)
                        << XXH3_64bits(rest.data(), rest.size()) << rest;
    try {
      engine.load_checkpoint(folder.path(), {.tag = "edited"});
    } catch (const FileError&) {
      EXPECT_EQ(engine.micro_steps(), 4);
      EXPECT_TRUE(identical(engine.state_dict(), weights));
      return true;
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    engine.load_checkpoint(folder.path());
    return false;
  }

  TemporaryFolder folder;
  std::shared_ptr<Probe> model = std::make_shared<Probe>(std::vector<int64_t>{3, 3, 3});
  Engine engine;
  Ema ema{engine, 0.5};
  std::filesystem::path file;
  Manifest original;
  StateDict weights;
};

TEST_F(AnEditedManifest, LoadsOrLeavesTheEngineAsItWasWhicheverValueIsWrong) {
  std::function<void(const Manifest::json_pointer&)> visit =
      [&](const Manifest::json_pointer& place) {
        if (place.to_string() == "/tensors") return;  // The reader's own tests cover those.
        if (!place.empty()) {
          for (const Manifest& value : {Manifest(), Manifest(-1), Manifest("p0")}) {
            refuses(place.to_string(), value);
          }
        }
        if (!original[place].is_structured()) return;
        for (const auto& item : original[place].items()) visit(place / item.key());
      };
  visit(Manifest::json_pointer());
}

TEST_F(AnEditedManifest, LoadsWithTheNullThatEarlierReleasesWroteForARateOfNan) {
  EXPECT_FALSE(refuses("/optimizers//groups/0/lr", nullptr));
}

class AnEditedCompactManifest : public AnEditedManifest {
 protected:
  AnEditedCompactManifest() : AnEditedManifest("tessera.moment_bits=8") {}
};

TEST_F(AnEditedCompactManifest, IsRefusedWithoutTheExponentsOfAMoment) {
  Manifest tensors = original["tensors"];
  ASSERT_EQ(tensors.erase("exponents/moment1/p0"), 1);
  EXPECT_TRUE(refuses("/tensors", tensors));
}

TEST_F(AnEditedManifest, IsRefusedWhereItWouldTrainWronglyOrNeverFinishLoading) {
  ASSERT_FALSE(refuses("/version", 1));
  const std::vector<std::pair<std::string, Manifest>> edits = {
      {"/counters/global_steps", -1},
      {"/counters/global_steps", 1e300},
      {"/counters/micro_steps", UINT64_MAX},
      {"/counters/skipped_steps", 2},
      {"/batch/micro", INT64_MAX},
      {"/batch/global", 0},
      {"/loss_scale/scale", 0},
      {"/window/total", -1},
      {"/window/unit", 0},
      {"/client_state", "{"},
      {"/optimizers//schedule/steps", int64_t{1} << 32},
      {"/optimizers//schedule/applied", -1},
      {"/optimizers//steps", nullptr},
      {"/optimizers//steps/p0", -1},
      {"/optimizers//steps", {{"p0", 1}, {"p2", 1}}},
      {"/optimizers//groups/0/options/eps", "small"},
      {"/ranks/0/optimizers/lamb/parameters/p1/step", -1},
      {"/ranks/0/optimizers/lamb/parameters/p1/exp_avg/tensor/name", "rank0/random/cpu"}};
  for (const auto& [place, value] : edits) EXPECT_TRUE(refuses(place, value)) << place;
}

}  // namespace
}  // namespace tessera::testing
