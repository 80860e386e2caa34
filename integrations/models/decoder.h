#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/files/file.h"
#include "engine/model/tied_names.h"
#include "integrations/models/model_config.h"
#include "tessera/language_model.h"
#include "tessera/recompute.h"

namespace tessera::models {

/// A language model that knows its config.json, and so can be exported.
class Decoder : public LanguageModel, public TiedNames {
 public:
  /// The folder that the weights came from.
  struct Source {
    std::filesystem::path folder;
    std::vector<std::shared_ptr<const files::InputFile>> companions;
  };

  int64_t vocab() const final { return config_.vocab(); }
  int64_t positions() const final { return config_.positions(); }
  const ModelConfig& config() const { return config_; }
  std::map<std::string, std::string> second_names() const final;

  std::optional<Source> source;

 protected:
  Decoder(ModelConfig config, std::optional<CheckpointOptions> recompute)
      : config_(std::move(config)), recompute_(recompute) {}

  /// Throws `UsageError` unless `tokens` is a batch of sequences that the model takes.
  void check_tokens(const at::Tensor& tokens) const;

  template <class Block>
  at::Tensor run_block(const Block& block, const at::Tensor& x) const {
    return recompute_ ? tessera::checkpoint(*recompute_, block, x) : block(x);
  }

 private:
  ModelConfig config_;
  std::optional<CheckpointOptions> recompute_;
};

}  // namespace tessera::models
