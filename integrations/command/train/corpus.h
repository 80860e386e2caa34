#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "integrations/data/packing.h"

namespace tessera::training {

/// What a model asks of its data.
struct CorpusNeeds {
  int64_t length = 0;
  int64_t vocab = 0;
  std::string tokenizer = {};  ///< The folder that has it. Without one, the model also takes bytes.
  data::Packing::Rows rows = data::Packing::Rows::packed;
};

/// A token file, or a text with one token per byte, as sequences. Copies are cheap.
class Corpus {
 public:
  /// Throws `UsageError`, which names `flag`, if the file cannot be read or does not suit.
  Corpus(const std::string& flag, const std::filesystem::path& path, const CorpusNeeds& needs);

  bool is_text() const { return !tokens_; }
  /// That of its tokenizer, or 0 for a text.
  int64_t tokenizer_vocab() const { return tokens_ ? tokens_->file().vocab() : 0; }
  /// In tokens.
  int64_t size() const { return tokens_ ? tokens_->file().size() : std::ssize(*text_); }

  /// Null for a text.
  const data::Packing* packing() const { return tokens_.get(); }

  size_t sequences() const { return tokens_ ? tokens_->sequences() : (size() - 2) / length_ + 1; }
  /// As `Packing::read`.
  void read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets,
            std::span<int64_t> positions) const;
  /// For a text: from a place that depends only on the seed, the step and the index in its batch.
  void draw(int64_t seed, int64_t step, int64_t index, std::span<int64_t> inputs,
            std::span<int64_t> targets, std::span<int64_t> positions) const;

 private:
  void open_tokens(const std::filesystem::path& path, const CorpusNeeds& needs);
  void open_text(const std::filesystem::path& path, const CorpusNeeds& needs);
  void read_text(int64_t start, std::span<int64_t> inputs, std::span<int64_t> targets,
                 std::span<int64_t> positions) const;

  int64_t length_;
  std::shared_ptr<const data::Packing> tokens_;
  std::shared_ptr<const std::string> text_;
};

}  // namespace tessera::training
