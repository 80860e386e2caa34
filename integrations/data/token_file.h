#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace tessera::data {

/// Whether `path` is a regular file that starts as a token file does.
bool is_token_file(const std::filesystem::path& path);

/// Consecutive positions of a file. Each has its token as the input, and the next as the target.
struct Piece {
  int64_t first = 0;
  int64_t count = 0;
};

struct Record {
  Piece positions;       ///< One fewer than its tokens.
  bool runs_on = false;  ///< It is plain text, which may be cut anywhere.
};

/// A memory-mapped token file; docs/token-files.md has the formats. Copies share the mapping, and
/// several threads may read at once.
class TokenFile {
 public:
  /// The target where the loss should leave a position out.
  static constexpr int64_t kIgnored = -100;

  /// Throws `UsageError` for another kind of file, and `FileError` for a missing or damaged one.
  explicit TokenFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  /// In tokens.
  int64_t size() const { return size_; }
  /// Of the tokenizer that made it.
  int64_t vocab() const { return vocab_; }
  size_t records() const { return ends_->size(); }
  Record record(size_t index) const;

  /// Throws `FileError` unless the file suits a pretrained model of that vocabulary.
  void require_vocab(int64_t model_vocab) const;

  /// Fills the starts of two spans. Targets are `kIgnored` where the file masks them. Throws
  /// `FileError` for a token beyond `vocab()`, or one that the file has since lost.
  void read(Piece piece, std::span<int64_t> inputs, std::span<int64_t> targets) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const uint32_t> tokens_;
  std::shared_ptr<const std::vector<uint64_t>> ends_;
  int64_t size_ = 0;
  int64_t vocab_ = 0;
};

}  // namespace tessera::data
