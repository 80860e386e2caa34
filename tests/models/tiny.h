#pragma once

#include <tessera/language_model.h>
#include <torch/torch.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "engine/files/safetensors.h"
#include "engine/files/tensors.h"
#include "tests/engine/harness/reference.h"

namespace tessera::testing {

inline constexpr const char* kTinyLlama = R"({
  "model_type": "llama", "vocab_size": 19, "hidden_size": 12, "intermediate_size": 20,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6,
  "max_position_embeddings": 16, "rms_norm_eps": 0.01, "rope_theta": 50
})";

inline constexpr const char* kTinyGpt2 = R"({
  "model_type": "gpt2", "vocab_size": 19, "n_embd": 12, "n_inner": 20, "n_layer": 2, "n_head": 3,
  "n_positions": 16, "layer_norm_epsilon": 0.01, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0
})";

/// A folder of this rank's own, with the same random weights on every rank: gains and biases too.
struct TinyFolder {
  explicit TinyFolder(const char* base, const std::vector<std::string>& settings = {})
      : config(Config::from_string(base)) {
    for (const std::string& setting : settings) config.assign(setting);
    std::ofstream(path() / "config.json") << config.to_json();
    const auto shapes = from_model_config(config);
    torch::manual_seed(0);
    for (const auto& item : shapes->named_parameters()) {
      weights.insert(item.key(), 0.4 * torch::randn(item.value().sizes()));
    }
    write(weights);
  }

  void write(const StateDict& tensors) const {
    std::vector<files::TensorInfo> infos;
    for (const auto& item : tensors) {
      infos.push_back(
          {item.key(), files::name_of(item->scalar_type(), item.key()), item->sizes().vec()});
    }
    files::SafetensorsWriter writer(path() / "model.safetensors", infos);
    for (const auto& item : tensors) writer.append(files::bytes_of(*item));
    writer.finish();
  }

  const std::filesystem::path& path() const { return folder.path(); }
  std::shared_ptr<LanguageModel> plain() const {
    return from_pretrained(path(), {.deferred = false});
  }

  TemporaryFolder folder;
  Config config;
  StateDict weights;
};

inline at::Tensor some_tokens(int64_t batch, int64_t time, int64_t seed = 0) {
  return ((torch::arange(batch * time) + seed).pow(3) % 101 % 19).view({batch, time});
}

}  // namespace tessera::testing
