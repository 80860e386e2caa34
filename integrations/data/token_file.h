#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace tessera::data {

/// Whether `path` is a regular file that starts as a token file does.
bool is_token_file(const std::filesystem::path& path);

/// A memory-mapped token file; docs/models.md has the format. Copies share the mapping, and several
/// threads may read at once.
class TokenFile {
 public:
  /// The target where the loss should leave a position out.
  static constexpr int64_t kIgnored = -100;

  /// Throws `UsageError` for another kind of file, and `FileError` for a missing or damaged one.
  explicit TokenFile(const std::filesystem::path& path);

  /// In tokens.
  int64_t size() const { return size_; }
  /// Of the tokenizer that made it.
  int64_t vocab() const { return vocab_; }

  /// Throws `FileError` unless the file suits a pretrained model of that vocabulary.
  void require_vocab(int64_t model_vocab) const;

  /// How many sequences of `length` inputs it makes. Every token but the first is the target of
  /// exactly one position, so the last sequence may be short.
  size_t sequences(int64_t length) const;

  /// Fills two spans of one length. Past the end of the file, inputs are 0. Targets are `kIgnored`
  /// there and where the file masks them. Throws `FileError` for a token beyond `vocab()`, or
  /// one that the file has since lost.
  void read(size_t sequence, std::span<int64_t> inputs, std::span<int64_t> targets) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const uint32_t> tokens_;
  int64_t size_ = 0;
  int64_t vocab_ = 0;
};

}  // namespace tessera::data
