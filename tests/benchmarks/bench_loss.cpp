// The chunked loss against whole logits, with Qwen's vocabulary and 4,096 tokens, in fp32.

#include <algorithm>
#include <chrono>

#include "integrations/models/head_loss.h"
#include "tests/benchmarks/job.h"
#include "tests/modules/counted_memory.h"

namespace tessera::bench {
namespace {

constexpr int64_t kVocab = 151'936;
constexpr int64_t kTokens = 4096;
constexpr int64_t kWidth = 896;  // Of Qwen2.5-0.5B.
constexpr int kRounds = 3;

struct Result {
  double seconds = 0;
  double bytes = 0;
  std::vector<at::Tensor> gradients = {};
};

Result measure(const std::vector<at::Tensor>& inputs, const std::function<at::Tensor()>& loss) {
  const testing::CountedMemory memory;
  const auto start = std::chrono::steady_clock::now();
  Result result{.gradients = torch::autograd::grad({loss()}, inputs)};
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  result.bytes = static_cast<double>(memory.peak());
  return result;
}

bool chunks_pay() {
  const at::Tensor hidden = torch::randn({kTokens, kWidth}).requires_grad_();
  const at::Tensor weight = (0.05 * torch::randn({kVocab, kWidth})).requires_grad_();
  const at::Tensor targets = torch::randint(kVocab, {kTokens}, at::kLong);
  std::vector<double> times;
  Result whole;
  Result chunked;
  for (int round = 0; round < kRounds; ++round) {
    whole = measure({hidden, weight}, [&] {
      return torch::cross_entropy_loss(torch::linear(hidden, weight), targets);
    });
    chunked = measure({hidden, weight}, [&] { return models::head_loss(hidden, weight, targets); });
    std::printf("whole: %.1f s, %.0f MiB; in chunks: %.1f s, %.0f MiB\n", whole.seconds,
                whole.bytes / kMiB, chunked.seconds, chunked.bytes / kMiB);
    times.push_back(chunked.seconds / whole.seconds);
  }
  std::ranges::sort(times);
  double gap = 0;
  for (size_t i = 0; i < whole.gradients.size(); ++i) {
    gap = std::max(gap,
                   ((chunked.gradients[i] - whole.gradients[i]).norm() / whole.gradients[i].norm())
                       .item<double>());
  }
  const World world = World::single_process();
  bool met =
      report(world, "memory, the gradients included", chunked.bytes / whole.bytes, "<=", 0.25);
  met &= report(world, "time", times[kRounds / 2], "<=", 1.05);
  return report(world, "millionths by which the gradients differ", 1e6 * gap, "<=", 10) && met;
}

}  // namespace
}  // namespace tessera::bench

int main() { return tessera::bench::chunks_pay() ? 0 : 1; }
