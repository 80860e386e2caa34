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

struct SaveOptions {
  /// The name of its folder. By default "global_step<N>", with a number after it if another run has
  /// that. One that you choose is refused then.
  std::string tag = {};
  /// Anything of your own that JSON can hold. Rank 0's is saved.
  Config client_state = {};
  /// Makes it the one that loads without a tag.
  bool save_latest = true;
  /// Leaves out the parameters that are frozen and that this run has never updated.
  bool exclude_frozen_parameters = false;
  /// Then removes all but this many of the checkpoints that this run saved as the latest, those
  /// from before a resume included. 0 keeps all.
  int keep_last = 0;
  /// Returns once this rank's share is copied in memory. A failure is thrown by a later `step`, or
  /// by `wait_for_checkpoint`, a save, a load or `destroy`.
  bool asynchronous = false;
};

struct LoadOptions {
  /// By default the one that the folder's `latest` names, or would name.
  std::string tag = {};
  /// Refuses a checkpoint that lacks one of the model's tensors, or has one that the model lacks.
  bool load_module_strict = true;
  bool load_optimizer_states = true;
  /// The schedules' positions, and the groups with their hyperparameters.
  bool load_lr_scheduler_states = true;
  /// Only parameters and buffers: no optimizer, schedule, counter, generator or registered state.
  bool load_module_only = false;
};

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
/// `dtype`. `checkpoint` is a tag's folder, or the folder above it for its latest. Returns the
/// names of the parameters that were left out of the checkpoint.
TESSERA_API std::vector<std::string> export_weights(const std::filesystem::path& checkpoint,
                                                    const std::filesystem::path& output,
                                                    at::ScalarType dtype = at::kFloat);

}  // namespace tessera
