#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "engine/world_access.h"
#include "integrations/trainer/determinism.h"
#include "integrations/trainer/run_folder.h"
#include "integrations/trainer/settle.h"
#include "tessera/trainer.h"

namespace tessera {

/// What stands behind a `Trainer`. A nested class would be exported with it.
struct [[gnu::visibility("hidden")]] Trainer::Run {
  zero::Sequencer& sequencer() const { return WorldAccess::ranks(world).sequencer(); }
  bool writes() const { return folder && world.rank() == 0; }

  /// Returns what `work` returns. If it throws on one rank, the others throw `PeerError`.
  template <class Work>
  auto guard(const char* name, const Work& work) {
    std::optional<trainer::Determinism> determinism;
    if (arguments.deterministic) determinism.emplace();
    decltype(work()) result = {};
    sequencer().guard(name, [&] { result = work(); });
    return result;
  }

  template <class Method, class... Values>
  void tell(Method method, const Values&... values) {
    for (const auto& callback : options.callbacks) (*callback.*method)(owner, values...);
  }

  // In setup.cpp.
  Run(Trainer & its_trainer, ModulePtr its_model, const TrainerArguments& given,
      TrainerOptions its_options);
  /// Makes the engine and its scheduler, as far as that is not done.
  void initialize();
  void create_engine();

  // In resume.cpp.
  /// Takes the saved run's flags for the optimizer and the schedule, where this run leaves them
  /// out and has not changed the config's value.
  void adopt_flags(const Config& saved);
  /// Initializes and resumes, unless that is done.
  void begin();
  void restore_position(const Config& state);
  /// Makes the folder's logs this run's, unless that is done. For rank 0.
  void rewind_logs();
  std::filesystem::path save();

  // In trainer.cpp.
  bool train();
  bool finished() const;
  bool agree_to_stop();
  StepReport step();
  /// Under `drop_last`, moves on to the next epoch unless this one still fills a step.
  void skip_short_end();
  Metrics score(const Task& task);
  Metrics evaluate();

  Trainer& owner;
  ModulePtr model;
  TrainerArguments asked;
  TrainerArguments arguments;  ///< As they hold.
  TrainerOptions options;
  World world;
  LogSink log;
  trainer::Settled settled;
  std::optional<trainer::RunFolder> folder;
  std::optional<trainer::RunFolder::Lock> lock;  ///< Rank 0 has it during `train`.
  std::optional<DistributedSampler> sampler;
  std::optional<Engine> engine;
  std::optional<LoadReport> resumed;

  bool awaits_scheduler = false;  ///< From `create_scheduler`.
  bool rate_is_flag = false;      ///< It then overrides the config's, in a resumed run too.
  bool decay_is_flag = false;
  bool begun = false;
  bool logs_rewound = false;
  DistributedSampler::Position position;  ///< After the last whole step.
  std::optional<int64_t> resumed_step;
  int64_t saved_step = 0;
  int64_t evaluated_step = -1;
  std::atomic<bool> stop_wanted = false;
};

}  // namespace tessera
