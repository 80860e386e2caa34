#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/config.h"
#include "tessera/export.h"
#include "tessera/recompute.h"

namespace tessera {

class Engine;

/// A target that the loss leaves out.
inline constexpr int64_t kIgnoredTarget = -100;

/// Sequences of one or more records each. All three are int64 [batch, time], best on the host.
struct TokenBatch {
  /// The number of targets that count, as the weight of the loss.
  double weight() const { return targets.ne(kIgnoredTarget).sum().item<double>(); }

  at::Tensor tokens;
  at::Tensor targets;  ///< The token that follows each, or `kIgnoredTarget`.
  /// They count up from 0 in each record. Undefined if each sequence is one record.
  at::Tensor positions = {};
};

/// A causal language model, under Hugging Face's parameter names and shapes.
class TESSERA_API LanguageModel : public torch::nn::Module {
 public:
  /// Logits [batch, time, vocab] of int64 `tokens` [batch, time].
  virtual at::Tensor forward(const at::Tensor& tokens) = 0;

  /// The mean cross-entropy, in fp32. `targets` holds the token that follows each of `tokens`, or
  /// `kIgnoredTarget`. If all are ignored, the loss is 0.
  ///
  /// Past about 2^26 logits, the built-in models compute them in chunks, and then the loss has no
  /// second derivative. If `targets` is on the host, they compute none for those that are ignored.
  at::Tensor loss(const at::Tensor& tokens, const at::Tensor& targets);
  /// The same, as if each record were a sequence of its own. It moves the batch to the model.
  at::Tensor loss(const TokenBatch& batch);

  virtual int64_t vocab() const = 0;
  /// The longest sequence that it takes: `max_position_embeddings`, or more with RoPE scaling.
  virtual int64_t positions() const = 0;

 protected:
  /// By default it calls `forward`, and refuses several records in a sequence.
  virtual at::Tensor mean_loss(const TokenBatch& batch);
};

/// Low-rank adapters. A layer's weight W acts as W + (alpha / rank) B A, and only A and B train.
/// They are the parameters "<layer>.lora_A" and "<layer>.lora_B".
struct LoraOptions {
  int64_t rank = 8;
  double alpha = 16;
  /// Ends of layers' names, such as "q_proj" or "attn.c_proj". By default, every linear layer of
  /// the blocks.
  std::vector<std::string> targets = {};
  double dropout = 0;  ///< Of the adapters' inputs.
};

struct PretrainedOptions {
  /// Runs every block under `tessera::checkpoint`.
  std::optional<CheckpointOptions> recompute = {};
  /// False turns off the dropout that config.json asks for.
  bool dropout = true;
  /// Adds adapters, and freezes all else.
  std::optional<LoraOptions> lora = {};
  /// The weights have no memory until `Engine::initialize`, which gives each rank its share alone.
  /// False makes an ordinary fp32 model, which also works without an engine.
  bool deferred = true;
  /// For a PEFT adapter: the folder of its base model, in place of the one that it names.
  std::filesystem::path base = {};
};

/// The GPT-2, Llama, Mistral, Qwen2 or Qwen3 model of a Hugging Face folder, in training mode.
/// Throws `UsageError` for a folder that it does not support, and `FileError` for a damaged one.
///
/// For the folder of a PEFT LoRA adapter, it is the base model, frozen, with that adapter. The base
/// is `options.base`, or else the model in the same folder, or else the folder that it names.
///
/// The weights are model.safetensors, shards with an index, or what `transformers_weights` in
/// config.json names. A tied head may be stored as the embedding, as `lm_head.weight`, or as both
/// with equal values. RoPE scaling is read from `rope_scaling` or `rope_parameters`. Attention is
/// LibTorch's `scaled_dot_product_attention`. Partial or interleaved RoPE, cross-attention and
/// pruned heads are refused, as is a tensor that is missing, unexpected or of the wrong shape.
TESSERA_API std::shared_ptr<LanguageModel> from_pretrained(const std::filesystem::path& folder,
                                                           const PretrainedOptions& options = {});

/// The model that the contents of a config.json describe, with random weights.
TESSERA_API std::shared_ptr<LanguageModel> from_model_config(const Config& config,
                                                             const PretrainedOptions& options = {});

struct SavePretrainedOptions {
  /// Float, Half or BFloat16. By default the engine's, but Float where adapters are merged.
  std::optional<at::ScalarType> dtype = {};
};

/// Collective. Rank 0 writes the engine's model, a tensor at a time, as a folder that
/// `transformers` loads: with adapters merged into the weights, and the tokenizer of the folder
/// that the model came from. It refuses to write into that folder.
///
/// An earlier export is replaced only once the new files are complete. If the model came from a
/// folder, tokenizer and generation files which that folder lacks are then removed; other files
/// stay. No file gets wider read permissions than its source. The built-in GPT exports as GPT-2,
/// without a tokenizer.
TESSERA_API void save_pretrained(Engine& engine, const std::filesystem::path& folder,
                                 const SavePretrainedOptions& options = {});

/// Collective. Likewise writes the model's adapters alone, in fp32, as a folder that PEFT loads.
/// It refuses a model in which anything else trains.
TESSERA_API void save_adapter(Engine& engine, const std::filesystem::path& folder);

}  // namespace tessera
