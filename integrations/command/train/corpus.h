#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "integrations/data/token_file.h"

namespace tessera::training {

/// What a model asks of its data.
struct CorpusNeeds {
  int64_t length = 0;
  int64_t vocab = 0;
  std::string tokenizer = {};  ///< The folder that has it. Without one, the model also takes bytes.
};

/// A token file, or a text with one token per byte, as sequences. Copies are cheap.
class Corpus {
 public:
  /// Throws `UsageError`, which names `flag`, if the file cannot be read or does not suit.
  Corpus(const std::string& flag, const std::filesystem::path& path, const CorpusNeeds& needs);

  bool is_text() const { return !tokens_; }
  /// That of its tokenizer, or 0 for a text.
  int64_t tokenizer_vocab() const { return tokens_ ? tokens_->vocab() : 0; }
  /// In tokens.
  int64_t size() const { return tokens_ ? tokens_->size() : std::ssize(*text_); }

  /// End to end, they make every token but the first a target once. The last may be padded.
  size_t sequences() const { return (size() - 2) / length_ + 1; }
  void read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets) const;
  /// For a text: from a place that depends only on the seed, the step and the index in its batch.
  void draw(int64_t seed, int64_t step, int64_t index, std::span<int64_t> inputs,
            std::span<int64_t> targets) const;

 private:
  void open_tokens(const std::filesystem::path& path, const CorpusNeeds& needs);
  void open_text(const std::filesystem::path& path, const CorpusNeeds& needs);
  void read_text(int64_t start, std::span<int64_t> inputs, std::span<int64_t> targets) const;

  int64_t length_;
  std::optional<data::TokenFile> tokens_;
  std::shared_ptr<const std::string> text_;
};

}  // namespace tessera::training
