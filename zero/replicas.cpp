#include "zero/replicas.h"

#include <algorithm>
#include <numeric>

#include "kernels/checksum.h"
#include "tessera/error.h"
#include "zero/comm/message.h"
#include "zero/intercept/intercept.h"

namespace tessera::zero {
namespace {

constexpr int64_t kUpdatesBetweenIdleChecks = 100;

/// None if an update may change the unit.
std::optional<uint64_t> idle_version(const Unit& unit) {
  uint64_t sum = 0;
  for (const Parameter* each : unit.parameters) {
    if (each->updated || each->tensor.requires_grad()) return {};
    sum += each->adoptions + (each->tensor.is_inference() ? 0 : each->tensor._version());
  }
  return sum;
}

}  // namespace

std::function<uint32_t()> Replicas::start_digest() {
  if (shards_.ranks().size() == 1) return [] { return 0U; };
  const bool thorough = digests_++ % kUpdatesBetweenIdleChecks == 0;
  std::vector<at::Tensor> weights;
  std::vector<std::pair<Idle*, std::optional<uint64_t>>> results;
  auto idle = idle_.begin();
  for (Unit& unit : shards_.units()) {
    Idle& last = *idle++;
    if (unit.plan().shards_weights) continue;
    const std::optional<uint64_t> version = idle_version(unit);
    if (!thorough && version && version == last.version) continue;
    weights.push_back(unit.weights()[unit.whole()]);
    results.emplace_back(&last, version);
  }
  return [this, results, checksums = shards_.start_checksums(weights)] {
    const std::vector<uint32_t> sums = checksums();
    for (size_t i = 0; i < sums.size(); ++i) *results[i].first = {results[i].second, sums[i]};
    return digest();
  };
}

uint32_t Replicas::digest() const {
  uint32_t digest = 0;
  uint32_t place = 0;
  for (const Idle& each : idle_) digest += kernels::checksum_term(each.checksum, place++);
  for (const Parameter& each : shards_.parameters()) {
    digest += kernels::checksum_term(each.writes, place++);
  }
  return digest;
}

void Replicas::compare(const std::vector<uint32_t>& digests) {
  if (first_different(digests) != 0) {
    digests_ = 0;  // The cause may be a checksum that is out of date.
    require_same();
  }
  refused_ = false;
}

void Replicas::require_same() {
  std::vector<size_t> all(shards_.parameters().size());
  std::iota(all.begin(), all.end(), 0);
  require_same(all);
}

void Replicas::require_same(std::span<const size_t> parameters) {
  if (shards_.ranks().size() == 1) return;
  const PauseInterception pause;
  std::vector<uint32_t> own;
  std::vector<at::Tensor> weights;
  std::vector<size_t> places;
  for (const size_t index : parameters) {
    const Parameter& parameter = shards_.parameters()[index];
    if (!is_vacant(parameter.storage())) {
      weights.push_back(parameter.flatten(parameter.tensor));
      places.push_back(own.size());
    }
    own.push_back(parameter.writes);
  }
  const std::vector<uint32_t> sums = shards_.checksums(weights);
  for (size_t i = 0; i < sums.size(); ++i) own[places[i]] += sums[i];

  const std::vector<std::vector<uint32_t>> all = shards_.ranks().order().all_gather(
      c10::str("the checksums of ", parameters.size(), " weights"), own);
  const size_t odd = first_different(all);
  if (odd == 0) return;
  refused_ = true;
  const size_t index = parameters[std::ranges::mismatch(all[0], all[odd]).in1 - all[0].begin()];
  throw PeerError(c10::str(
      "ranks 0 and ", odd, " hold different values of \"", shards_.parameters()[index].name,
      "\", since they did not write the same to it; make the ",
      "write, such as torch::load, inside Engine::with_gathered, which gives rank 0's result to ",
      "all, or make it alike on every rank"));
}

void Replicas::watch(const std::map<Unit*, at::Tensor>& pinned, std::span<const size_t> shared,
                     const std::function<void()>& edit) {
  if (shards_.ranks().size() == 1) return edit();
  std::vector<Parameter*> parameters;
  std::vector<at::Tensor> weights;
  std::vector<uint32_t> writes;
  for (const auto& [unit, memory] : pinned) {
    for (Parameter* each : unit->parameters) {
      parameters.push_back(each);
      weights.push_back(memory.narrow(0, each->range.begin, each->range.size()));
      writes.push_back(each->writes);
    }
  }
  const std::vector<uint32_t> before = shards_.checksums(weights);
  const auto note_writes = [&](std::span<const size_t> alike) {
    const std::vector<uint32_t> after = shards_.checksums(weights);
    for (size_t i = 0; i < after.size(); ++i) {
      const uint32_t change = after[i] - before[i];
      // The write that answers a refusal may happen to change nothing.
      const bool replaced =
          (change != 0 || refused_) && std::ranges::binary_search(alike, parameters[i]->index);
      parameters[i]->writes = replaced ? 0 : writes[i] + change;
    }
  };
  try {
    edit();
  } catch (...) {
    note_writes({});
    throw;
  }
  note_writes(shared);
}

}  // namespace tessera::zero
