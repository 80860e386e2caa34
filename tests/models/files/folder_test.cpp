#include "integrations/models/folder.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "engine/files/safetensors.h"
#include "tests/models/files/support.h"

namespace tessera::test {
namespace {

namespace fs = std::filesystem;
using models::LlamaSpec;
using models::ModelConfig;
using Tensors = std::vector<files::TensorInfo>;

constexpr const char* kLlama = R"({
  "model_type": "llama", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 12,
  "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
  "max_position_embeddings": 16, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
  "eos_token_id": [2, 3], "use_cache": true
})";

Config llama_with(const std::vector<std::string>& settings) {
  Config config = Config::from_string(kLlama);
  for (const std::string& setting : settings) config.assign(setting);
  return config;
}

LlamaSpec spec_with(const std::vector<std::string>& settings) {
  return std::get<LlamaSpec>(ModelConfig(llama_with(settings)).spec());
}

TEST(AModelConfig, RefusesOtherMathsAndWrongValuesByName) {
  for (const std::string setting : {"model_type=gemma",
                                    "model_type=null",
                                    "hidden_act=mish",
                                    "quantization_config={bits: 4}",
                                    "rope_scaling.rope_type=longrope",
                                    "rope_parameters.partial_rotary_factor=0.5",
                                    "partial_rotary_factor=0.5",
                                    "rope_interleaved=true",
                                    "add_cross_attention=true",
                                    "is_causal=false",
                                    "pruned_heads={a: [1]}",
                                    "auto_map={AutoModelForCausalLM: \"a.B\"}",
                                    "rope_parameters.full_attention={}",
                                    "rope_scaling=4",
                                    "hidden_size=wide",
                                    "hidden_size=0",
                                    "num_hidden_layers=1000000",
                                    "num_key_value_heads=3",
                                    "head_dim=3",
                                    "rms_norm_eps=-1",
                                    "attention_dropout=2",
                                    "pad_token_id=11",
                                    "tie_word_embeddings=maybe"}) {
    EXPECT_THAT(message_of<UsageError>([&] { spec_with({setting}); }),
                HasSubstr(setting.substr(0, setting.find('=')) + ": "));
  }
  EXPECT_THAT(message_of<UsageError>([] { spec_with({"rope_scaling.type=linear"}); }),
              HasSubstr("rope_scaling.factor: is missing"));
}

TEST(AModelConfig, GivesEachFamilyItsWindowsAndBiases) {
  EXPECT_THAT(spec_with({"sliding_window=4"}).windows, ElementsAre(0, 0));
  EXPECT_THAT(spec_with({"model_type=mistral"}).windows, ElementsAre(4096, 4096));
  EXPECT_THAT(spec_with({"model_type=mistral", "sliding_window=null"}).windows, ElementsAre(0, 0));
  std::vector<std::string> qwen = {"model_type=qwen2", "sliding_window=4", "max_window_layers=1"};
  EXPECT_THAT(spec_with(qwen).windows, ElementsAre(0, 0));
  qwen.emplace_back("use_sliding_window=true");
  EXPECT_THAT(spec_with(qwen).windows, ElementsAre(0, 4));
  qwen.emplace_back(R"(layer_types=["sliding_attention", "full_attention"])");
  EXPECT_THAT(spec_with(qwen).windows, ElementsAre(4, 0));
  EXPECT_TRUE(spec_with(qwen).qkv_bias);
  EXPECT_FALSE(spec_with(qwen).output_bias);
}

// Four pairs that turn by 1, 0.1, 0.01 and 0.001 radians a position, before scaling.
TEST(Rope, SlowsEachPairAsItsScalingSays) {
  const auto expect = [](const std::string& keys, int64_t length, std::vector<double> expected) {
    for (const std::string section : {"rope_scaling=", "rope_parameters="}) {
      const auto actual = spec_with({section + keys}).rope.frequencies(8, length);
      for (size_t i = 0; i < 4; ++i) EXPECT_NEAR(actual[i] / expected[i], 1, 1e-6) << keys << i;
    }
  };
  expect(R"({"rope_type": "default", "rope_theta": 16})", 8, {1, 0.5, 0.25, 0.125});
  expect(R"({"type": "linear", "factor": 2})", 8, {0.5, 0.05, 0.005, 0.0005});
  expect(R"({"type": "dynamic", "factor": 7})", 16, {1, 0.1, 0.01, 0.001});
  // At twice the length the base grows by (7 * 2 - 6)^(8/6) = 16.
  expect(R"({"type": "dynamic", "factor": 7})", 32, {1, 0.05, 0.0025, 0.000125});
  const double kept = (128 * 0.1 / (2 * std::numbers::pi) - 1) / 3;
  expect(R"({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
             "original_max_position_embeddings": 128})",
         8, {1, 0.1 * (kept + (1 - kept) / 8), 0.01 / 8, 0.001 / 8});
  // 32 turns fall at pair 0.7 and one turn at pair 2.2, so the blend runs from pair 0 to pair 3.
  const std::string yarn =
      R"({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024})";
  expect(yarn, 8, {1, 0.075, 0.005, 0.00025});
  EXPECT_DOUBLE_EQ(spec_with({"rope_scaling=" + yarn}).rope.amplitude, 1 + 0.1 * std::log(4));
  EXPECT_EQ(spec_with({"rope_scaling=" + yarn}).positions, 4096);
}

struct AFolder : ::testing::Test {
  AFolder() {
    scratch.put("config.json", kLlama);
    for (const auto& [name, sizes] : layout_of(ModelConfig(llama_with({})).spec()).weights) {
      tensors.push_back({name, "BF16", sizes});
    }
  }

  /// All are zeros, but for the last tensor's bytes.
  void write(const Tensors& some, const std::string& name = "model.safetensors", char last = 0) {
    files::SafetensorsWriter writer(scratch.path() / name, some);
    for (const files::TensorInfo& tensor : writer.tensors()) {
      const std::string bytes(tensor.bytes, tensor.name == some.back().name ? last : '\0');
      writer.append(std::as_bytes(std::span(bytes)));
    }
    writer.finish();
  }

  std::string refusal() const {
    return message_of<UsageError>([&] { return models::ModelFolder(scratch.path()); });
  }
  int64_t vocab() const { return models::ModelFolder(scratch.path()).config.vocab(); }

  Scratch scratch;
  Tensors tensors;
};

TEST_F(AFolder, ReadsTheSameFromAConfigAsWindowsOrAPersonSavesIt) {
  write(tensors);
  const auto exported = [&] {
    return models::ModelFolder(scratch.path()).config.to_json("float32");
  };
  const std::string clean = exported();
  std::string crlf = "\xEF\xBB\xBF";
  for (const char c : std::string_view(kLlama)) {
    crlf.append(c == '\n' ? "\r" : "") += c;
  }
  const std::string quoted = llama_with({R"(hidden_size="8")", R"(rms_norm_eps="1e-5")",
                                         R"(eos_token_id=["2", 3.0])", R"(use_cache="True")"})
                                 .to_json();
  for (const std::string& text : {crlf, quoted}) {
    scratch.put("config.json", text);
    EXPECT_EQ(exported(), clean);
  }
  EXPECT_EQ(models::ModelFolder(scratch.path()).config.positions(), 16);
}

TEST_F(AFolder, MayBeShardedAndHoldOldBuffersAndOtherWeights) {
  tensors.push_back({"model.layers.0.self_attn.rotary_emb.inv_freq", "F32", {2}});
  write({tensors.begin(), tensors.begin() + 3}, "a.safetensors");
  write({tensors.begin() + 3, tensors.end()}, "b.safetensors");
  write({{"output.weight", "F32", {2}}}, "consolidated.safetensors");
  nlohmann::json index;
  for (size_t i = 0; i < tensors.size(); ++i) {
    index["weight_map"][tensors[i].name] = i < 3 ? "a.safetensors" : "b.safetensors";
  }
  scratch.put("model.safetensors.index.json", index.dump());
  EXPECT_EQ(vocab(), 11);
  scratch.put("b.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(message_of<FileError>([&] { vocab(); }),
              AllOf(HasSubstr("b.safetensors"), HasSubstr("git lfs pull")));
  scratch.put("b.safetensors", "cut");
  EXPECT_THROW(vocab(), FileError);
}

TEST_F(AFolder, MayHoldATiedHeadUnderEitherNameButNotTwoValues) {
  tensors.push_back({"lm_head.weight", "BF16", {11, 8}});
  write(tensors);
  EXPECT_EQ(vocab(), 11);
  write({tensors.begin() + 1, tensors.end()});
  EXPECT_EQ(vocab(), 11);
  write(tensors, "model.safetensors", 1);
  EXPECT_THAT(refusal(), HasSubstr("set tie_word_embeddings to false"));
}

TEST_F(AFolder, WhoseWeightsDoNotFitItsConfigIsRefused) {
  write({tensors.begin(), tensors.end() - 1});
  EXPECT_THAT(refusal(), HasSubstr("lacks 'model.norm.weight'"));
  tensors.push_back({"score.weight", "F32", {2, 8}});
  write(tensors);
  EXPECT_THAT(refusal(), HasSubstr("has 'score.weight', which"));
  tensors[0].shape = {12, 8};
  write(tensors);
  EXPECT_THAT(refusal(), HasSubstr("as [12, 8] and config.json as [11, 8]"));
  tensors[0].dtype = "I8";
  write(tensors);
  EXPECT_THAT(refusal(), HasSubstr("unquantized"));
}

TEST_F(AFolder, OfAnotherKindGetsItsRemedy) {
  const auto refusal_of = [](const fs::path& path) {
    return message_of<UsageError>([&] { return models::ModelFolder(path); });
  };
  EXPECT_THAT(refusal_of("distilbert/distilgpt2"), HasSubstr("hf download"));
  EXPECT_THAT(refusal_of(scratch.path() / "config.json"), HasSubstr("name the folder"));
  scratch.put("ds/latest", "global_step1");
  scratch.put("ds/global_step1/mp_rank_00_model_states.pt", "PK");
  EXPECT_THAT(message_of<FileError>([&] { return models::ModelFolder(scratch.path() / "ds"); }),
              HasSubstr("DeepSpeed"));
  fs::remove_all(scratch.path() / "ds");
  EXPECT_THAT(refusal(), HasSubstr("download the weights"));
  scratch.put("pytorch_model.bin", "PK");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("pytorch_model.bin"), HasSubstr("save_pretrained")));
  scratch.put("config.json", R"({"model_type": )");
  EXPECT_THAT(refusal(), HasSubstr("config.json:1"));
}

TEST_F(AFolder, WithAnAdapterTakesOnlyPlainLoraThatFits) {
  write(tensors);
  const std::string layer = "base_model.model.model.layers.1.mlp.up_proj.lora_";
  write({{layer + "A.weight", "F32", {2, 8}}, {layer + "B.weight", "BF16", {12, 2}}},
        "adapter_model.safetensors");
  const auto configure = [&](const std::string& setting) {
    Config config = Config::from_string(R"({"peft_type": "LORA", "r": 2, "lora_alpha": 3,
        "use_dora": false, "rank_pattern": {}, "modules_to_save": null, "bias": "none"})");
    scratch.put("adapter_config.json", config.assign(setting).to_json());
  };
  configure("use_rslora=true");
  const models::ModelFolder folder(scratch.path());
  EXPECT_THAT(folder.adapted_layers, ElementsAre("model.layers.1.mlp.up_proj"));
  EXPECT_DOUBLE_EQ(folder.adapter.value().shape.scale(), 3 / std::sqrt(2));
  for (const std::string setting :
       {"use_dora=true", "peft_type=IA3", "bias=all", "init_lora_weights=pissa",
        "modules_to_save=['lm_head']", "alpha_pattern={up_proj: 4}", "a_later_option=1"}) {
    configure(setting);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(setting.substr(0, setting.find('='))),
                                 HasSubstr("merge_and_unload")));
  }
  configure("lora_alpha=null");
  EXPECT_THAT(refusal(), HasSubstr("lora_alpha: expected a number"));
  configure("r=4");
  EXPECT_THAT(refusal(), HasSubstr("up_proj.lora_A' that fits"));
  configure("base_model_name_or_path=org/model");
  fs::remove(scratch.path() / "config.json");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("'org/model'"), HasSubstr("--base-model")));
}

TEST_F(AFolder, HasTheWeightsThatItsConfigNames) {
  write({{"output.weight", "F32", {2}}});
  write(tensors, "tuned.safetensors");
  scratch.put("config.json", llama_with({"transformers_weights=tuned.safetensors"}).to_json());
  EXPECT_EQ(vocab(), 11);
  for (const char* name : {"../tuned.safetensors", "tuned.bin"}) {
    scratch.put("config.json", llama_with({}).set("transformers_weights", name).to_json());
    EXPECT_THAT(refusal(), HasSubstr("as transformers_weights"));
  }
}

TEST_F(AFolder, IsProtectedFromAnExportByAnyPath) {
  const fs::path& source = scratch.path();
  fs::create_directory_symlink(source, source / "link");
  fs::create_directory(source / "copy");
  fs::create_symlink(source / "config.json", source / "copy/config.json");
  for (const fs::path& target : {source, source / "link", source / "new/../"}) {
    EXPECT_THROW(models::ModelSource{source}.protect_from(target), UsageError) << target;
  }
  EXPECT_THROW(models::ModelSource{source / "copy"}.protect_from(source), UsageError);
  EXPECT_NO_THROW(models::ModelSource{source}.protect_from(source / "copy"));
  EXPECT_NO_THROW(models::ModelSource{source}.protect_from(source / "new"));
}

}  // namespace
}  // namespace tessera::test
