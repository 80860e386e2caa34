#pragma once

#include <cstdint>
#include <string_view>

namespace tessera::models {

/// The shape of a GPT-2 model.
struct GptSpec {
  int64_t layers = 4;
  int64_t width = 128;
  int64_t heads = 4;
  int64_t vocab = 256;
  int64_t positions = 128;

  /// Reads "gpt:layers=6,width=512,heads=8,vocab=8192". What it leaves out keeps its default.
  /// Throws `UsageError`.
  static GptSpec parse(std::string_view text, int64_t positions);

  /// The tied head is counted once.
  int64_t parameter_count() const;
};

}  // namespace tessera::models
