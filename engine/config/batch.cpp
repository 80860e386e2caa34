#include "engine/config/batch.h"

#include <algorithm>

#include "engine/config/key.h"

namespace tessera::config {
namespace {

constexpr const char* kGlobal = "train_batch_size";
constexpr const char* kMicro = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

int64_t largest_batch() { return static_cast<int64_t>(root_key().child(kGlobal)->upper->value); }

/// Fills in the zeros as DeepSpeed does, rounding down.
void complete(BatchSettings& batch, int64_t ranks) {
  const auto share = [&](int64_t parts) {
    return std::max<int64_t>(1, batch.global / ranks / parts);
  };
  if (batch.accumulation == 0) batch.accumulation = batch.micro > 0 ? share(batch.micro) : 1;
  if (batch.micro == 0) batch.micro = share(batch.accumulation);
  if (batch.global == 0) {  // Capped on the way, against overflow.
    batch.global = std::min(batch.micro * batch.accumulation, largest_batch() + 1) * ranks;
  }
}

std::string misfit(const Cursor& root, const BatchSettings& batch, int ranks) {
  const auto term = [&](const char* name, int64_t value) {
    return std::string(name) + ' ' + std::to_string(value) +
           (root[name].present() ? "" : " (derived)");
  };
  return "the batch sizes do not fit: " + term(kGlobal, batch.global) + " is not " +
         term(kMicro, batch.micro) + " x " + term(kAccumulation, batch.accumulation) + " x " +
         std::to_string(ranks) + (ranks == 1 ? " rank" : " ranks") +
         "; change one of them or the number of ranks";
}

}  // namespace

BatchSettings resolve_batch(const Cursor& root, const ResolveOptions& options, Node& resolved,
                            Findings& findings) {
  const Cursor global = root[kGlobal], micro = root[kMicro], accumulation = root[kAccumulation];
  BatchSettings batch{.global = global.integer(),
                      .micro = micro.integer(),
                      .accumulation = accumulation.integer(),
                      .managed_accumulation = root["managed_gradient_accumulation"].flag(),
                      .sum_over_ranks = root["gradient_allreduce_op"].text() == "sum"};
  const int ranks = options.world_size;
  complete(batch, ranks);
  if (findings.refused(global) || findings.refused(micro) || findings.refused(accumulation)) {
    return batch;
  }
  if (!global.present() && !micro.present()) {
    if (!global.node().is_guess && !micro.node().is_guess) {
      findings.error(root,
                     "neither " + std::string(kGlobal) + " nor " + kMicro + " is given; set one");
    } else if (!options.allow_auto) {
      findings.error(micro.node().is_guess ? micro : global,
                     "is \"auto\" and cannot be derived; give " + std::string(kGlobal) + " or " +
                         kMicro + " a value in the config, or with Config::fill_auto");
    }
    return batch;
  }
  if (batch.global > largest_batch()) {
    findings.error(micro, "makes " + std::string(kGlobal) + " larger than " +
                              std::to_string(largest_batch()) + "; lower it or " + kAccumulation);
  } else if (batch.global % ranks != 0 ||
             batch.global / ranks != batch.micro * batch.accumulation) {
    findings.error(global.present() ? global : micro, misfit(root, batch, ranks));
  }
  const bool open = accumulation.node().is_guess && !(global.present() && micro.present());
  if (open && options.allow_auto) return batch;
  Node sizes = Node::object();
  sizes.put(kGlobal, {batch.global});
  sizes.put(kMicro, {batch.micro});
  sizes.put(kAccumulation, {batch.accumulation});
  for (const Node& size : sizes.items) resolved.erase(size.key);
  resolved.items.insert(resolved.items.begin(), sizes.items.begin(), sizes.items.end());
  return batch;
}

int implied_ranks(const Cursor& root) {
  int64_t rest = root[kGlobal].integer();
  if (rest < 1 || rest > largest_batch()) return 1;
  for (const char* name : {kMicro, kAccumulation}) {
    const int64_t factor = root[name].integer();
    if (factor < 1 || rest % factor != 0) return 1;
    rest /= factor;
  }
  return static_cast<int>(rest);
}

}  // namespace tessera::config
