// The public Config: reading and changing values by path.
#include <cmath>

#include "engine/config/nearest.h"
#include "tests/config/support.h"

namespace tessera::config {
namespace {

TEST(Get, ConvertsToTheTypeAskedFor) {
  const auto config = Config::from_string("a: {n: 5e8, s: 'x', l: [1, 2.5], b: 'true', z: null}");
  EXPECT_EQ(config.get<int>("a.n"), 500'000'000);
  EXPECT_EQ(config.get<double>("a.l.1"), 2.5);
  EXPECT_TRUE(config.get<bool>("a.b"));
  EXPECT_THAT(config.get<std::vector<double>>("a.l"), ElementsAre(1, 2.5));
  EXPECT_EQ(config.get<Config>("a").get<std::string>("s"), "x");
  EXPECT_EQ(config.get("a.z", 7), 7);
  EXPECT_EQ(config.get("a.s.deeper", "none"), "none");
  EXPECT_FALSE(config.contains("a.l.2"));
}

TEST(Get, RefusesWhatDoesNotFit) {
  const auto config = Config::from_string("half: 0.5\nbig: 1e10");
  EXPECT_EQ(error_of([&] { config.get<int>("half"); }),
            "line 1: half: expected an integer, but found 0.5");
  EXPECT_THAT(error_of([&] { config.get("big", 1); }), HasSubstr("a smaller integer"));
  EXPECT_EQ(error_of([&] { config.get<int>("a.b"); }), "a.b: is missing");
  EXPECT_THAT(error_of([&] { config.contains("a..b"); }), HasSubstr("is no key path"));
}

TEST(Set, CreatesSectionsAndLeavesCopiesAlone) {
  const Config original;
  Config config = original;
  config.set("optimizer.params.betas", {0.8, 0.9}).set("optimizer.params.betas.1", 0.95);
  config.set("tessera.freeze.0.match", std::vector<std::string>{"a", "b"});
  EXPECT_THAT(config.get<std::vector<double>>("optimizer.params.betas"), ElementsAre(0.8, 0.95));
  EXPECT_EQ(config.get<std::string>("tessera.freeze.0.match.1"), "b");
  EXPECT_EQ(original.to_json(), "{}");
}

TEST(Set, AFailureChangesNothing) {
  auto config = Config::from_string("a: 1, l: [1]");
  const std::string before = config.to_json();
  EXPECT_THAT(error_of([&] { config.set("a.b", 1); }), HasSubstr("a.b: cannot be set"));
  EXPECT_THAT(error_of([&] { config.set("l.2", 1); }), HasSubstr("l.2: cannot be set"));
  EXPECT_THAT(error_of([&] { config.set("a", std::nan("")); }), HasSubstr("not finite"));
  EXPECT_THAT(error_of([&] { config.assign("a"); }), HasSubstr("write key.path=value"));
  EXPECT_THAT(error_of([&] { config.assign("a=[1,"); }), HasSubstr("a: this [ is never closed"));
  EXPECT_THAT(error_of([&] { config.assign("a=\xE9"); }), HasSubstr("not UTF-8"));
  EXPECT_EQ(config.to_json(), before);
}

TEST(Set, ReplacesAKeyUnderItsOldSpelling) {
  auto config = Config::from_string(R"(
      train_batch_size: 1, bfloat16: {enabled: true}
      zero_optimization: {stage: 3, cpu_offload: true, max_live_parameters: 5})");
  EXPECT_EQ(config.get<std::string>("zero_optimization.offload_optimizer.device"), "cpu");
  config.set("bf16.enabled", false)
      .set("zero_optimization.offload_optimizer.device", "none")
      .set("zero_optimization.cpu_offload_param", true)
      .set("zero_optimization.stage3_max_live_parameters", 6);
  const Resolved result = resolve(config, {});
  EXPECT_THAT(result.remarks, IsEmpty());
  EXPECT_EQ(result.settings.precision.weights, Dtype::fp32);
  EXPECT_EQ(result.settings.zero.offload_optimizer.device, OffloadDevice::none);
  EXPECT_EQ(result.settings.zero.offload_param.device, OffloadDevice::cpu);
  EXPECT_EQ(result.settings.zero.max_live_parameters, 6);

  auto flag = Config::from_string("zero_optimization: true");
  EXPECT_EQ(flag.set("zero_optimization.overlap_comm", false).get<int>("zero_optimization.stage"),
            1);
}

TEST(Assign, TypesAValueAsAFileWould) {
  const Case cases[] = {{"a=3", "3"},           {"a = 1e-4", "1e-4"},  {"a=True", "true"},
                        {"a=[1,2]", "[1, 2]"},  {"a={b:1}", "{b: 1}"}, {"a='3'", "'3'"},
                        {"a=x=y,}", "'x=y,}'"}, {"a=", "''"},          {"a=null", "null"}};
  for (const auto& [assignment, value] : cases) {
    EXPECT_EQ(Config().assign(assignment).to_json(), Config::from_string("a: " + value).to_json());
  }
}

TEST(FillAuto, FillsOnlyWhatSaysAuto) {
  auto config = Config::from_string("a: 'auto', b: 1, l: ['auto', 'auto']");
  config.fill_auto("a", 2).fill_auto("b", 2).fill_auto("c", 2).fill_auto("l", {3, 4});
  EXPECT_EQ(config.to_json(), Config::from_string("a: 2, b: 1, l: [3, 4]").to_json());
}

TEST(Differences, NamePathsAndIgnoreOrderAndTheFormOfNumbers) {
  EXPECT_THAT(differences(Config::from_string("a: 1, s: {x: 1, y: [1, 2]}, gone: true"),
                          Config::from_string("s: {y: [1, 3], x: 1.0, new: 'n'}, a: 1e0")),
              ElementsAre("s.y: [1, 2] versus [1, 3]", "s.new: unset versus \"n\"",
                          "gone: true versus unset"));
}

TEST(Nearest, RanksByEditsWithASwapAsOne) {
  const std::vector<std::string> known = {"bias", "sitar", "Stage", "stages"};
  EXPECT_THAT(nearest("stgae", known, 2), ElementsAre("Stage", "stages"));
  EXPECT_THAT(nearest("BAIS", known, 1), ElementsAre("bias"));
  EXPECT_EQ(nearest("", known, 9).size(), known.size());
  EXPECT_THAT(nearest("x", {}, 1), IsEmpty());
}

}  // namespace
}  // namespace tessera::config
