#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "integrations/models/gpt_spec.h"

namespace tessera::training {

/// A text file, held in memory, as a source of training sequences with one token per byte.
///
/// How the file was saved makes no difference: a byte-order mark is dropped, UTF-16 becomes UTF-8,
/// and every line end becomes "\n".
class TextData {
 public:
  /// Throws `UsageError` if the file cannot be read, or does not suit the model.
  TextData(const std::filesystem::path& path, const models::GptSpec& model, int64_t seed);

  /// Sequence `index` of that step's global batch: the model's positions and one token more, from
  /// a place in the text that depends only on the seed, `step` and `index`.
  std::span<const uint8_t> sequence(int64_t step, int64_t index) const;

  size_t size() const { return text_.size(); }

 private:
  std::string text_;
  size_t length_;
  int64_t seed_;
};

}  // namespace tessera::training
