#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/batch_statistics.h"
#include "engine/checkpoint/lineage.h"
#include "engine/config/resolve.h"
#include "engine/freezer.h"
#include "engine/inventory.h"
#include "engine/loss_scaler.h"
#include "engine/max_norm.h"
#include "engine/optim/optimizers.h"
#include "engine/reporter.h"
#include "engine/rnn_weights.h"
#include "engine/trace.h"
#include "engine/window.h"
#include "offload/recycler.h"
#include "tessera/engine.h"
#include "zero/gatherer.h"
#include "zero/gradient_hooks.h"
#include "zero/reducer.h"
#include "zero/replicas.h"

namespace tessera {

struct Counters {
  int64_t applied() const { return global_steps - skipped_steps; }

  int64_t global_steps = 0;
  int64_t global_samples = 0;
  int64_t micro_steps = 0;
  int64_t skipped_steps = 0;
  int64_t skipped_in_a_row = 0;
  bool last_applied = false;
};

/// The arrays of an `Ema`.
using Averages = std::map<const zero::Unit*, offload::Array>;

/// The parts of an engine, in the order in which `initialize` builds them.
struct EngineCore {
  using Body = std::function<void(const zero::Ballots&)>;
  using ReadPart = std::function<at::Tensor(zero::Unit&, zero::Range)>;

  EngineCore(World its_world, ModulePtr its_model, const LogSink& sink);
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;
  ~EngineCore();

  const config::Settings& settings() const { return resolved.settings; }
  ModuleTree module_tree() const { return {model, modules}; }
  zero::Sequencer& sequencer() const { return ranks.sequencer(); }

  /// Runs `body` as a collective call of this engine, after `adopt_moved`.
  void call(zero::Call call, const Body& body);
  /// The same for a call that reads or changes shards: gathered weights are written back first.
  void call_on_shards(const std::string& name, const std::function<void()>& body);
  /// The same for one that reads out the whole model, which must be one on all ranks.
  void call_on_model(const std::string& name, const std::function<void()>& body);
  /// Throws if the modules have a parameter now that they did not have under that name at first.
  void require_known_parameters() const;
  /// Throws if a call is under way, or an EMA has lent its weights.
  void require_between_calls(const std::string& name) const;
  /// Throws if a failure has left the weights or their state half changed.
  void require_unbroken(const std::string& name) const;
  /// Takes in tensors that `set_data` or `torch::load` gave other memory.
  void adopt_moved();
  /// Throws if one of `patterns` fits no parameter.
  std::vector<size_t> select(const char* operation, const std::vector<std::string>& patterns) const;
  /// For the body of a call. The parameters as `read` gives their owned parts, and the buffers.
  StateDict whole_state(const StateDictOptions& options, const ReadPart& read);
  /// Throws if a backward has failed in this window.
  void require_sound_window() const;
  /// Starts a new accumulation window.
  void drop_gradients();
  /// Writes the window's batch sizes into the resolved config.
  void publish_batch();
  /// Waits for an asynchronous save, and throws once if it failed.
  void finish_saving();
  /// Those whose default generators a checkpoint holds.
  std::vector<at::Device> random_devices() const;
  /// Collective. Gives every parameter whole weights of its own.
  void hand_back();

  World world;
  zero::Ranks& ranks;
  ModulePtr model;
  std::vector<NamedModule> modules;
  LogSink log;
  int64_t number = 0;  ///< Among the engines of its world.
  config::Resolved resolved;
  std::optional<Inventory> inventory;
  std::optional<Freezer> freezer;
  std::optional<RnnWeights> rnn_weights;
  std::optional<Trace> trace;
  std::unique_ptr<offload::Recycler> recycler;  ///< Where the CPU computes.
  std::optional<offload::Store> store;
  std::optional<zero::Shards> shards;
  std::optional<zero::Gatherer> gatherer;
  std::optional<zero::Reducer> reducer;
  std::optional<zero::Replicas> replicas;
  std::optional<optim::Optimizers> optimizers;
  std::optional<zero::GradientHooks> hooks;
  std::optional<SharedMaxNorm> max_norm;
  std::optional<BatchStatistics> statistics;
  std::optional<Window> window;
  std::optional<LossScaler> scaler;
  Reporter reporter{*this};

  std::map<std::string, Stateful> statefuls;
  std::map<std::string, std::weak_ptr<Averages>> averages;
  checkpoints::Lineage lineage;
  std::future<void> saving;

  Counters counters;
  std::vector<at::TensorOptions> buffer_options;  ///< By buffer, after `initialize`.
  std::vector<bool> trained_at_first;  ///< By parameter, `requires_grad` after `initialize`.
  bool filled = false;                 ///< Every rank has taken the parameters over.
  bool holds = false;                  ///< See Note [Additive reduction].
  bool contributed = false;            ///< This rank has had a weight above 0 in the window.
  bool lent = false;                   ///< The weights are an EMA's.
  int forwards = 0;                    ///< Under way. Below stage 3 they are no calls.
  bool window_spoilt = false;
  std::string broken;  ///< Why no call may follow, once that is so.
};

}  // namespace tessera
