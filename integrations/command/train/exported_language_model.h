#pragma once

#include <filesystem>
#include <memory>

#include "integrations/command/train/plan.h"
#include "tessera/exported_model.h"
#include "tessera/language_model.h"

namespace tessera::training {

/// Throws `UsageError` unless the .pt2 file maps tokens to their logits.
ExportSummary summarize_export(const std::filesystem::path& file);

/// Runs such a model. The engine gets `exported` itself, so that its weights keep Python's names.
class ExportedLanguageModel final : public LanguageModel {
 public:
  ExportedLanguageModel(std::shared_ptr<ExportedModel> exported, int64_t vocab, int64_t positions)
      : exported_(std::move(exported)), vocab_(vocab), positions_(positions) {}

  at::Tensor forward(const at::Tensor& tokens) override { return exported_->forward({tokens})[0]; }
  int64_t vocab() const override { return vocab_; }
  int64_t positions() const override { return positions_; }

 private:
  std::shared_ptr<ExportedModel> exported_;
  int64_t vocab_;
  int64_t positions_;
};

}  // namespace tessera::training
