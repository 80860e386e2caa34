#pragma once

#include <torch/data/datasets/base.h>
#include <torch/data/example.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "tessera/export.h"
#include "tessera/language_model.h"

namespace tessera {

namespace data {
class Packing;
}

// Both datasets read a memory-mapped token file, as tools/make_tokens.py writes. Copies share the
// mapping, and several threads may read at once.
//
// Plain text is cut into consecutive sequences, so every token but its first is a target once. A
// chat or another record that is longer than a sequence loses its end, or is left out if no target
// is left, and a notice on standard error counts those.
//
// The script may replace the file during a run, which goes on reading the old one. If the file is
// truncated in place, a read throws `FileError`, or raises SIGBUS before Linux 5.14.

/// One record in each sequence, for any causal model.
class TESSERA_API TokenDataset : public torch::data::datasets::Dataset<TokenDataset> {
 public:
  /// Throws `UsageError` for another kind of file, and `FileError` for a missing or damaged one.
  TokenDataset(const std::filesystem::path& path, int64_t length);

  /// The int64 tokens [length] and their targets, as `LanguageModel::loss` takes them. A target is
  /// `kIgnoredTarget` in a prompt, and in padding.
  torch::data::Example<> get(size_t index) override;
  std::optional<size_t> size() const override;

  /// Of the tokenizer that made the file.
  int64_t vocab() const;
  /// Throws `FileError` unless the file suits a pretrained model of that vocabulary: its own must
  /// be no larger, and at most 1024 smaller. `tessera train` makes this check.
  void require_vocab(int64_t model_vocab) const;

 private:
  std::shared_ptr<const data::Packing> packing_;
  int64_t length_;
};

/// As many whole records in each sequence as fit, for a model that keeps them apart. Its methods
/// are like `TokenDataset`'s.
class TESSERA_API PackedDataset
    : public torch::data::datasets::BatchDataset<PackedDataset, TokenBatch> {
 public:
  PackedDataset(const std::filesystem::path& path, int64_t length);

  TokenBatch get_batch(c10::ArrayRef<size_t> indices) override;
  std::optional<size_t> size() const override;
  void require_vocab(int64_t model_vocab) const;

 private:
  std::shared_ptr<const data::Packing> packing_;
  int64_t length_;
};

}  // namespace tessera
