#pragma once

#include <cstdint>
#include <vector>

namespace tessera::models {

/// Rotary position embeddings, with the scalings that `transformers` defines.
struct Rope {
  enum class Scaling { none, linear, dynamic, llama3, yarn };

  /// The angle per position of each of the `head_size / 2` pairs, in a sequence of `length`.
  std::vector<float> frequencies(int64_t head_size, int64_t length) const;

  Scaling scaling = Scaling::none;
  double theta = 10000;
  double factor = 1;
  int64_t original_positions = 0;  ///< The length that the model was trained on before scaling.
  /// llama3 and yarn: a pair that turns this often within the original length is slowed by the
  /// whole factor, or not at all. Those in between are blended.
  double slow_turns = 1;
  double fast_turns = 32;
  bool whole_pairs = true;  ///< yarn: rounds the ends of the blend outwards.
  double amplitude = 1;     ///< Multiplies the sines and cosines.
};

}  // namespace tessera::models
