#include "integrations/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// YaRN blends along the index of the pair.
double yarn_share(const Rope& rope, double head_size, double pair) {
  const auto pair_with = [&](double turns) {
    return head_size * std::log(static_cast<double>(rope.original_positions) / (turns * kTurn)) /
           (2 * std::log(rope.theta));
  };
  const double fast = pair_with(rope.fast_turns);
  const double slow = pair_with(rope.slow_turns);
  const double first = std::max(rope.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.whole_pairs ? std::ceil(slow) : slow, head_size - 1);
  return std::clamp((pair - first) / (first == last ? 0.001 : last - first), 0.0, 1.0);
}

// Llama 3 blends along the number of turns.
double llama3_share(const Rope& rope, double frequency) {
  const double turns = static_cast<double>(rope.original_positions) * frequency / kTurn;
  if (turns >= rope.fast_turns) return 0;
  if (turns <= rope.slow_turns) return 1;
  return (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns);
}

}  // namespace

std::vector<float> Rope::frequencies(int64_t head_size, int64_t length) const {
  const auto size = static_cast<double>(head_size);
  double base = theta;
  if (scaling == Scaling::dynamic && length > original_positions && head_size > 2) {
    const double stretch = static_cast<double>(length) / static_cast<double>(original_positions);
    base *= std::pow(factor * stretch - (factor - 1), size / (size - 2));
  }
  std::vector<float> all(head_size / 2);
  for (size_t i = 0; i < all.size(); ++i) {
    const auto pair = static_cast<double>(i);
    const double frequency = std::pow(base, -2 * pair / size);
    double slowed = 0;  // The share of it that is divided by the factor.
    if (scaling == Scaling::linear) slowed = 1;
    if (scaling == Scaling::llama3) slowed = llama3_share(*this, frequency);
    if (scaling == Scaling::yarn) slowed = yarn_share(*this, size, pair);
    all[i] = static_cast<float>(frequency * (1 - slowed + slowed / factor));
  }
  return all;
}

}  // namespace tessera::models
