#include "integrations/trainer/saved_run.h"

#include "engine/checkpoint/reader.h"
#include "tessera/error.h"

namespace tessera::trainer {

std::optional<SavedRun> SavedRun::peek(const RunFolder& folder) try {
  if (!folder.resumes()) return {};
  const auto path = checkpoints::find_checkpoint(folder.checkpoints());
  if (!path) return {};
  const checkpoints::Reader reader(*path);
  SavedRun saved{.state = reader.client_state()};
  reader.guarded([&] {
    const checkpoints::Json& counters = reader.manifest().at("counters");
    const checkpoints::Json& sizes = reader.manifest().at("batch");
    saved.steps = counters.at("global_steps");
    saved.samples = counters.at("global_samples");
    if (!sizes.at("changed")) saved.batch = sizes.at("global").get<int64_t>();
  });
  // A checkpoint without that key leaves the warm-up to arguments.json.
  if (!saved.state.contains("trainer.rate_is_flag")) {
    if (const auto warmup = folder.described_warmup())
      saved.state.set("trainer.warmup_steps", *warmup);
  }
  return saved;
} catch (const FileError&) {
  return {};
}

bool SavedRun::had_other_data(int64_t size, bool shuffle) const {
  return state.get("trainer.size", size) != size ||
         state.get("trainer.shuffle", shuffle) != shuffle;
}

DistributedSampler::Position SavedRun::position(int64_t size, bool shuffle) const {
  // Saved by a loop of the user's own.
  if (!state.contains("trainer.epoch")) return {samples / size, samples % size};
  return {state.get<int64_t>("trainer.epoch"),
          had_other_data(size, shuffle) ? 0 : state.get<int64_t>("trainer.samples")};
}

}  // namespace tessera::trainer
