#include "engine/config/batch.h"

#include <algorithm>

#include "engine/config/key.h"

namespace tessera::config {
namespace {

constexpr const char* kGlobal = "train_batch_size";
constexpr const char* kMicro = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";

/// Fills in the zeros as DeepSpeed does, rounding down.
void complete(BatchSettings& batch, int64_t ranks) {
  const auto share = [&](int64_t parts) {
    return std::max<int64_t>(1, batch.global / ranks / parts);
  };
  if (batch.accumulation == 0) batch.accumulation = batch.micro > 0 ? share(batch.micro) : 1;
  if (batch.micro == 0) batch.micro = share(batch.accumulation);
  if (batch.global == 0) {
    const auto limit = static_cast<int64_t>(root_key().child(kGlobal)->upper->value);
    batch.global = std::min(std::min(batch.micro * batch.accumulation, limit + 1) * ranks, limit);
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
  if (batch.global % ranks != 0 || batch.global / ranks != batch.micro * batch.accumulation) {
    findings.error(global.present() ? global : micro, misfit(root, batch, ranks));
  }
  const bool open = accumulation.node().is_guess && !(global.present() && micro.present());
  if (open && options.allow_auto) return batch;
  resolved.put(kGlobal, {batch.global});
  resolved.put(kMicro, {batch.micro});
  resolved.put(kAccumulation, {batch.accumulation});
  return batch;
}

}  // namespace tessera::config
