#include "tests/integrations/train.h"
#include "tests/models/token_bytes.h"

namespace tessera::command_test {
namespace {

using ::testing::HasSubstr;

class Lora : public Train {
 protected:
  void SetUp() override {
    Train::SetUp();
    make_base("base", "0");
    std::vector<uint32_t> entries;
    std::vector<uint64_t> ends;
    for (uint32_t record = 0; record < 60; ++record) {
      for (uint32_t i = 0; i < 3 + (record % 8); ++i) entries.push_back((record + i) % 9);
      ends.push_back(entries.size());
    }
    write("records.tokens", test::token_bytes(256, entries, ends));
  }

  void make_base(const std::string& name, const std::string& seed) {
    const Changes options = {{"output", name},
                             {"steps", "1"},
                             {"seed", seed},
                             {"model", "gpt:layers=1,width=64,heads=2"}};
    ASSERT_EQ(run_with({"--export"}, options).status, 0);
  }

  Outcome tune(const Words& switches, Changes options = {}) {
    options.insert({{"model", "base/model"}, {"data", "records.tokens"}});
    return run_with(switches, options);
  }
};

TEST_F(Lora, WritesAnAdapterAndSmallCheckpointsThatNeedTheSameBase) {
  const Words lora = {"--lora", "rank=1, targets=c_attn+c_fc", "--save-every", "3"};
  const Outcome whole = tune(lora, {{"output", "whole"}, {"ranks", "2"}});
  ASSERT_EQ(whole.status, 0) << whole;
  EXPECT_THAT(whole.out, HasSubstr("Training 576 parameters"));
  EXPECT_THAT(whole.err, HasSubstr("7 of the 60 records"));
  EXPECT_FALSE(exists(path("whole/model")));
  EXPECT_THAT(read("whole/adapter/adapter_config.json"), HasSubstr("\"lora_alpha\": 2"));
  EXPECT_LT(file_size(path("whole/checkpoints/global_step3/rank0.save1.safetensors")),
            file_size(path("base/model/model.safetensors")) / 10);

  ASSERT_EQ(tune(lora, {{"steps", "3"}, {"ranks", "2"}}).status, 0);
  Words resumed = lora;
  resumed.push_back("--resume");
  make_base("other", "1");
  EXPECT_THAT(tune(resumed, {{"model", "other/model"}}), ends_with(2, "on other base weights"));
  EXPECT_THAT(tune({"--lora", "rank=1,alpha=9,targets=c_attn+c_fc", "--resume"}),
              ends_with(2, "had --lora rank=1,alpha=2,targets=c_attn+c_fc;"));
  resumed.push_back("--export");
  ASSERT_EQ(tune(resumed, {{"ranks", "2"}}).status, 0);
  EXPECT_EQ(read("out/adapter/adapter_model.safetensors"),
            read("whole/adapter/adapter_model.safetensors"));
  EXPECT_TRUE(exists(path("out/model/model.safetensors")));

  // The adapter and the merged model go on from the same loss.
  std::vector<double> losses;
  for (const std::string model : {"adapter", "model"}) {
    ASSERT_EQ(tune({}, {{"model", "out/" + model}, {"output", model}, {"steps", "1"}}).status, 0);
    losses.push_back(nlohmann::json::parse(read(model + "/metrics.jsonl")).at("loss"));
    EXPECT_TRUE(exists(path(model) / model));
  }
  EXPECT_NEAR(losses[0], losses[1], 1e-5);
}

TEST_F(Lora, ExportsTheBestStepOfARunThatStopsEarly) {
  // The evaluation gets worse, since it is of other tokens.
  write("other.tokens", test::token_bytes(256, std::vector<uint32_t>(20, 200)));
  const Words flags = {"--lora",       "--learning-rate", "0.03", "--eval-data",
                       "other.tokens", "--eval-every",    "1"};
  Words patient = flags;
  patient.insert(patient.end(), {"--patience", "2"});
  const Outcome stopped = tune(patient, {{"steps", "50"}});
  ASSERT_EQ(stopped.status, 0) << stopped;
  const size_t best = metrics().size() - 2;
  EXPECT_THAT(stopped.out, HasSubstr("Best: step " + std::to_string(best)));
  ASSERT_EQ(tune(flags, {{"steps", std::to_string(best)}, {"output", "short"}}).status, 0);
  EXPECT_EQ(read("out/adapter/adapter_model.safetensors"),
            read("short/adapter/adapter_model.safetensors"));
  EXPECT_THAT(tune(flags, {{"output", "short"}}), ends_with(2, "of an earlier run"));
}

TEST_F(Lora, RefusesWhatItCannotDo) {
  EXPECT_THAT(tune({"--lora", "r=4"}), ends_with(2, "--lora has 'r=4'"));
  EXPECT_THAT(tune({"--lora", "rank=0"}), ends_with(2, "the rank must be from 1"));
  EXPECT_THAT(tune({"--lora", "targets=q_proj"}, {{"ranks", "2"}}),
              ends_with(2, "this model has c_attn"));
  EXPECT_THAT(run_with({"--lora"}), ends_with(2, "needs a pretrained model"));
  EXPECT_THAT(tune({"--lora"}, {{"model", "m.pt2"}}), ends_with(2, "--lora cannot change a .pt2"));
  EXPECT_THAT(tune({"--patience", "2"}), ends_with(2, "need --eval-data"));
  EXPECT_FALSE(exists(path("out")));
}

}  // namespace
}  // namespace tessera::command_test
