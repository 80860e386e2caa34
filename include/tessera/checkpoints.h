#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tessera/config.h"
#include "tessera/export.h"

namespace tessera {

using StateDict = torch::OrderedDict<std::string, at::Tensor>;

/// Saving changes no result, except that inside an accumulation window at stages 0 and 1 it changes
/// the order in which gradients are summed. Saves and loads stream in pieces of 4 MiB; only
/// buffers, an opaque optimizer's tensors and a weight that changes its memory format are held
/// whole.
///
/// - A sparse buffer is refused. A buffer that was registered or first defined after `initialize`
///   is saved, but not exported.
/// - Of an options class that does not serialise itself, only the rate, decay and momentum are
///   saved.
/// - An opaque optimizer that has entries in `state()` and saves none is an error. State that it
///   keeps elsewhere and does not save is lost without notice.
/// - A save waits for another process's save to the same folder for half of the world's time-out,
///   and then throws. Without file locks between machines, two saves at once can make each other
///   fail.
/// - A new checkpoint grants no more read access than the one before it, nor an export than its
///   checkpoint. A file that replaces another keeps that one's mode and group.
struct SaveOptions {
  /// The name of its folder. By default "global_step<N>", with a number after it if another run has
  /// that. One that you choose is refused then, unless the other run shares this one's history and
  /// did not save that checkpoint as the latest: then the other one is renamed, as from "best" to
  /// "best.2", with a warning.
  std::string tag = {};
  /// Anything of your own that JSON can hold. Rank 0's is saved.
  Config client_state = {};
  /// Makes it the one that loads without a tag.
  bool save_latest = true;
  /// Leaves out the parameters that are frozen and that this run has never updated.
  /// When you resume, fill them yourself, as the saved run did.
  bool exclude_frozen_parameters = false;
  /// Then removes all but this many of the checkpoints that this run saved as the latest, those
  /// from before a resume included. 0 keeps all.
  int keep_last = 0;
  /// Returns once this rank's share is copied in memory. A failure is thrown by a later `step`, or
  /// by `wait_for_checkpoint`, a save, a load or `destroy`.
  /// The tag is settled before it returns.
  bool asynchronous = false;
};

/// What a load does in the less common cases:
///
/// - Ranks that the saved run did not have keep their own random number generators.
/// - A buffer takes the shape and dtype that the saved run had changed it to, and an empty buffer
///   takes any. Other differences of shape are refused. A strict load needs buffers that were added
///   after `initialize` to be registered already; an empty tensor will do.
/// - If either run has added a group or moved a parameter, each parameter returns to its saved
///   group. A group that was added for parameters that the checkpoint lacks is refused, and so is a
///   parameter whose state another optimizer made. A saved optimizer that the engine lacks gets a
///   warning.
/// - If you change a value of the optimizer, a group from `add_parameter_group` that had inherited
///   it follows, except for a decay that it had multiplied. To change that decay, or a value of the
///   group's own, add the group before loading.
/// - If you change the rate under a scheduler object, its present rate is scaled in proportion.
/// - `set_scheduler` may come before or just after the load. A class derived from
///   `ReduceLROnPlateauScheduler` cannot be wound back in a running engine, which gets a warning.
/// - An opaque optimizer that rank 0 steps alone loads on any number of ranks. So does what a
///   `PerTensorOptimizer` writes for each parameter through `torch::optim::serialize`. Anything
///   else that it writes returns to the rank that wrote it. If that differs between ranks, the load
///   needs the same number of ranks, and keeps the optimizer spread over them even if it is no
///   longer declared per-tensor, with a warning.
/// - Checkpoints of early releases do not record their run. A run that resumes from one also owns
///   those beside it that have the same model and whose steps lead up to it.
struct LoadOptions {
  /// By default the one that the folder's `latest` names, or else the newest that was saved as the
  /// latest. A folder with only other checkpoints, or parts of one, is refused.
  std::string tag = {};
  /// Refuses a checkpoint that lacks one of the model's tensors, or has one that the model lacks.
  bool load_module_strict = true;
  bool load_optimizer_states = true;
  /// The schedules' positions, and the groups with their hyperparameters.
  bool load_lr_scheduler_states = true;
  /// Only parameters and buffers: no optimizer, schedule, counter, generator or registered state.
  bool load_module_only = false;
};

/// In a folder, "model.safetensors" wins over an index that does not list it, as in `transformers`.
///
/// These rules also hold for `load_checkpoint` and `EngineOptions::weights`:
/// - Different values under the names of one tied weight are refused. If the load is not strict,
///   the first name wins and the others are reported as unexpected.
/// - Integer and float8 tensors never load into a floating-point parameter, since quantised values
///   mean nothing without their scale.
/// - A buffer takes another floating-point dtype by rounding, and any other dtype only if no value
///   changes. A floating-point buffer takes 8-bit integers only as a mask of zeros and ones.
struct WeightOptions {
  /// Refuses weights that lack one of the model's tensors, or have one that the model lacks.
  bool strict = true;
  /// Pairs of a prefix in the file and the model's for it. The first that fits a name replaces it.
  std::vector<std::pair<std::string, std::string>> prefixes = {};
};

struct LoadReport {
  std::filesystem::path path;
  std::vector<std::string> missing = {};     ///< In the model, and left as they were.
  std::vector<std::string> unexpected = {};  ///< In the file, and not used.
  Config client_state = {};
  std::vector<std::string> excluded = {};  ///< Frozen and left out of the checkpoint on request.
};

/// Something of your own that checkpoints should carry, such as a position in the data.
struct Stateful {
  std::function<StateDict()> save;
  /// Gets, on the host, what this rank saved; or rank 0's, if the number of ranks has changed.
  std::function<void(const StateDict&)> load;
};

/// Streams the weights and buffers of a checkpoint into one safetensors file, with the weights in
/// `dtype`: by default fp32, or fp64 for those that trained in it. `checkpoint` is a tag's folder,
/// or the folder above it for its latest. Returns the names of the parameters that were left out of
/// the checkpoint.
TESSERA_API std::vector<std::string> export_weights(const std::filesystem::path& checkpoint,
                                                    const std::filesystem::path& output,
                                                    std::optional<at::ScalarType> dtype = {});

}  // namespace tessera
