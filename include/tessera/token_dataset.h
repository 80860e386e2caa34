#pragma once

#include <torch/data/datasets/base.h>
#include <torch/data/example.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "tessera/export.h"

namespace tessera {

namespace data {
class TokenFile;
}

/// A memory-mapped token file, as tools/make_tokens.py writes, cut into consecutive sequences.
/// Copies share the mapping, and several threads may read at once.
///
/// The inputs of sequence i start at token i * length, so every token but the first is a target
/// once. The script may replace the file during a run, which goes on reading the old one. If the
/// file is truncated in place, a read throws `FileError`, or raises SIGBUS before Linux 5.14.
class TESSERA_API TokenDataset : public torch::data::datasets::Dataset<TokenDataset> {
 public:
  /// Throws `UsageError` for another kind of file, and `FileError` for a missing or damaged one.
  TokenDataset(const std::filesystem::path& path, int64_t length);

  /// The int64 tokens [length] and their targets, as `LanguageModel::loss` takes them. A target is
  /// `kIgnoredTarget` in a prompt, and in the padding of the last sequence.
  torch::data::Example<> get(size_t index) override;
  std::optional<size_t> size() const override { return size_; }

  /// Of the tokenizer that made the file.
  int64_t vocab() const;
  /// Throws `FileError` unless the file suits a pretrained model of that vocabulary: its own must
  /// be no larger, and at most 1024 smaller. `tessera train` makes this check.
  void require_vocab(int64_t model_vocab) const;

 private:
  std::shared_ptr<const data::TokenFile> file_;
  int64_t length_;
  size_t size_;
};

}  // namespace tessera
