#include "tessera/sampler.h"

#include <ATen/ops/tensor.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "tessera/error.h"

namespace tessera {
namespace {

/// The finaliser of SplitMix64.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// A permutation of [0, size) that takes no memory and is the same with every standard library: a
/// Feistel network over a power of four, repeated until it lands in range. Saved runs rely on it.
uint64_t permute(uint64_t index, uint64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const int half = std::max(4, (static_cast<int>(std::bit_width(size)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 1; round <= kRounds; ++round) {
      const uint64_t noise = scramble(scramble(key + round * kGoldenRatio) ^ right);
      left = std::exchange(right, left ^ (noise & mask));
    }
    index = left << half | right;
  } while (index >= size);
  return index;
}

int64_t checked_size(size_t size) {
  if (size > 0 && size <= size_t{1} << 62) return static_cast<int64_t>(size);
  throw UsageError(c10::str("the dataset has ", size, " samples; give it from 1 to 2^62"));
}

}  // namespace

struct DistributedSampler::State {
  struct Dealt {
    Position after;
    int64_t own = 0;
  };

  size_t sample_at(int64_t place) const {
    if (!options.shuffle) return place;
    const uint64_t key = scramble(static_cast<uint64_t>(options.seed) + 1);
    return permute(place, size, scramble(key + cursor.epoch));
  }

  void seek(Position to) {
    if (to.epoch < 0 || to.samples < 0) {
      throw UsageError("DistributedSampler: a position cannot be negative; count both from 0");
    }
    cursor = done = to.samples < size ? to : Position{to.epoch + 1, 0};
    dealt.clear();
    advanced = false;
  }

  at::Tensor to_tensor() const {
    return at::tensor({done.epoch, done.samples, size, options.seed, int64_t{options.shuffle}},
                      at::kLong);
  }

  void from_tensor(const at::Tensor& saved) {
    const auto field = [&](int64_t index) { return saved[index].item<int64_t>(); };
    seek({field(0), field(2) == size ? field(1) : 0});
    options.seed = field(3);
    options.shuffle = field(4) != 0;
  }

  int64_t size = 0;
  int64_t rank = 0;
  int64_t ranks = 1;
  SamplerOptions options;
  Position done = {};
  Position cursor = {};  ///< How far this pass has dealt.
  std::deque<Dealt> dealt = {};
  bool advanced = false;  ///< In this pass.
};

DistributedSampler::DistributedSampler(size_t size, const World& world,
                                       const SamplerOptions& options)
    : state_(
          std::make_shared<State>(State{checked_size(size), world.rank(), world.size(), options})) {
}

void DistributedSampler::reset(std::optional<size_t> new_size) {
  State& state = *state_;
  const bool passed = !state.advanced && !state.dealt.empty() && state.cursor.samples == state.size;
  if (new_size) state.size = checked_size(*new_size);
  state.seek(passed ? state.dealt.back().after : state.done);
}

std::optional<std::vector<size_t>> DistributedSampler::next(size_t batch_size) {
  State& state = *state_;
  if (batch_size == 0) throw UsageError("DistributedSampler: choose a batch size of 1 or more");
  const auto batch = static_cast<int64_t>(std::min<size_t>(batch_size, state.size + 1));
  const int64_t least = state.options.drop_last ? batch * state.ranks : 1;
  if (state.size < least) {
    throw UsageError(c10::str("DistributedSampler: drop_last leaves none of the ", state.size,
                              " samples; turn it off, or choose a smaller batch"));
  }
  const int64_t first = state.cursor.samples;
  if (state.size - first < least) {
    // Such as after a resume with larger batches. No `advance` would end this epoch.
    if (state.done == state.cursor) state.done = {state.cursor.epoch + 1, 0};
    return {};
  }
  const int64_t count = std::min(batch * state.ranks, state.size - first);
  const int64_t extra = count % state.ranks;
  const int64_t own = count / state.ranks + (state.rank < extra ? 1 : 0);
  const int64_t begin = first + state.rank * (count / state.ranks) + std::min(state.rank, extra);
  std::vector<size_t> samples(own > 0 ? own : std::min(batch, state.size));
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    samples[i] = state.sample_at(own > 0 ? begin + i : i);
  }
  const bool last = state.size - (first + count) < least;
  state.cursor.samples = last ? state.size : first + count;
  state.dealt.push_back({last ? Position{state.cursor.epoch + 1, 0} : state.cursor, own});
  return samples;
}

int64_t DistributedSampler::advance() {
  State& state = *state_;
  if (state.dealt.empty()) {
    throw UsageError(
        "DistributedSampler::advance: no batch is outstanding; call it once for each batch");
  }
  const State::Dealt oldest = state.dealt.front();
  state.dealt.pop_front();
  state.done = oldest.after;
  state.advanced = true;
  return oldest.own;
}

DistributedSampler::Position DistributedSampler::position() const { return state_->done; }
void DistributedSampler::seek(Position position) { state_->seek(position); }

Stateful DistributedSampler::state() const {
  return {
      .save =
          [state = state_] {
            return StateDict{{"position", state->to_tensor()}};
          },
      .load = [state = state_](const StateDict& saved) { state->from_tensor(saved["position"]); }};
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("position", state_->to_tensor(), /*is_buffer=*/true);
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  at::Tensor saved;
  archive.read("position", saved, /*is_buffer=*/true);
  state_->from_tensor(saved);
}

}  // namespace tessera
