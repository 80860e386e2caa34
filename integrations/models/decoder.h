#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/model/tied_names.h"
#include "integrations/models/folder.h"
#include "integrations/models/records.h"
#include "tessera/language_model.h"
#include "tessera/recompute.h"

namespace tessera::models {

class Projection;

/// A language model that knows its config.json, and so can be exported.
class Decoder : public LanguageModel, public TiedNames {
 public:
  at::Tensor forward(const at::Tensor& tokens) final;
  int64_t vocab() const final { return config_.vocab(); }
  int64_t positions() const final { return config_.positions(); }
  const ModelConfig& config() const { return config_; }
  std::map<std::string, std::string> second_names() const final;

  std::optional<ModelSource> source;

 protected:
  Decoder(ModelConfig config, std::optional<CheckpointOptions> recompute)
      : config_(std::move(config)), recompute_(recompute) {}

  /// What the head gets: [batch, time, width].
  virtual at::Tensor hidden(const at::Tensor& tokens, const Records& records) = 0;
  virtual const at::Tensor& token_embedding() const = 0;
  /// Registers `lm_head`. Without one, the head is tied to the token embedding.
  void add_head(int64_t width, double deviation);

  template <class Block>
  at::Tensor run_block(const Block& block, const at::Tensor& x) const {
    return recompute_ ? tessera::checkpoint(*recompute_, block, x) : block(x);
  }

 private:
  at::Tensor mean_loss(const TokenBatch& batch) final;
  /// Throws `UsageError` unless `tokens` is a batch of sequences that the model takes.
  void check_tokens(const at::Tensor& tokens) const;

  std::shared_ptr<Projection> head_;
  ModelConfig config_;
  std::optional<CheckpointOptions> recompute_;
};

}  // namespace tessera::models
