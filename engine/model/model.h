#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/checkpoint/format.h"
#include "engine/config/settings.h"
#include "engine/model/batch_statistics.h"
#include "engine/model/module_tree.h"
#include "engine/model/patterns.h"
#include "tessera/engine.h"

namespace tessera {

class InitialWeights;

/// A parameter or a buffer.
struct ModelTensor {
  const std::string& name() const { return names.front(); }

  at::Tensor tensor;
  std::vector<std::string> names;  ///< Several if it is tied.
  std::vector<ParameterKind> kinds = {};
  /// Its module keeps running statistics. For a buffer: it is one of them.
  bool with_statistics = false;
  bool persistent = true;        ///< Otherwise only checkpoints hold it. See `PythonState`.
  std::string second_name = {};  ///< One that files may have for it. See `TiedNames`.

  // Of a parameter. Whether it is frozen now is its tensor's `requires_grad`.
  bool trained_at_first = false;            ///< After `initialize`.
  std::optional<int64_t> unfreeze_at = {};  ///< The count of applied updates that unfreezes it.

  // Of a buffer, when the engine took it.
  std::vector<int64_t> first_sizes = {};
  at::TensorOptions first_options = {};
};

/// A buffer as the modules have it now. It is theirs to resize, to give another dtype, to replace,
/// and to register late: after `initialize`, as a cache may be on its first use.
struct LiveBuffer {
  ModelTensor entry;
  checkpoints::Changes changes;  ///< Since `initialize`.
  bool late = false;
};

/// The user's modules as the engine knows them: one record for each tensor, in the order of the
/// module tree, with its names, its kinds and its freezing. A parameter's place in `parameters()`
/// is its index everywhere. Where its values lie is up to `zero::ShardedModel`.
class Model {
 public:
  /// Throws `UsageError` for a parameter that tessera cannot train.
  Model(ModulePtr root, std::vector<NamedModule> others);

  const ModulePtr& root() const { return root_; }
  ModuleTree tree() const { return {root_, others_}; }
  const std::vector<ModelTensor>& parameters() const { return parameters_; }
  /// Integer parameters are among these.
  const std::vector<ModelTensor>& buffers() const { return buffers_; }
  /// Null if there is none.
  const ModelTensor* first_fp64_parameter() const;
  bool is_buffer(const at::Tensor& tensor) const;
  /// Whether nothing else of the model lies in this parameter's storage.
  bool has_own_storage(size_t parameter) const { return !shares_storage_.at(parameter); }

  std::optional<size_t> find(const at::Tensor& parameter) const;
  std::optional<size_t> look_up(const std::string& name) const;
  /// Throws `UsageError` with the nearest names.
  size_t find(const std::string& name) const;

  /// The parameters that one of `patterns` fits, by any of their names or modules. `on_miss` gets
  /// a complaint about each pattern that fits none.
  std::vector<size_t> select(std::span<const std::string> patterns,
                             const std::function<void(const std::string&)>& on_miss) const;

  /// The same for a call of the user's, where a miss is a `UsageError`.
  std::vector<size_t> select(const std::string& operation,
                             std::span<const std::string> patterns) const;

  /// One line for each tensor, for ranks to compare.
  std::vector<std::string> describe() const;
  /// Throws if the modules have a parameter now that they did not have under that name at first.
  void require_known_parameters() const;

  // Freezing, in freezing.cpp.

  /// Clears `requires_grad`. A parameter that was frozen for good stays so, whatever `until` says.
  void freeze(std::span<const size_t> parameters, std::optional<int64_t> until);
  void unfreeze(std::span<const size_t> parameters);
  /// Unfreezes those whose update has come.
  void unfreeze_due(int64_t applied_updates);
  /// Applies the config's rules, and takes the result as how training starts.
  void apply_freeze_config(std::span<const config::FreezeRule> rules, const LogSink& log);

  // Buffers, in buffers.cpp. Each rank keeps them whole.

  /// Inside a collective call. Moves them to `device` with rank 0's values, and casts floating ones
  /// to `dtype` if it is given.
  void place_buffers(const InitialWeights& values, zero::Ranks& ranks, at::Device device,
                     std::optional<at::ScalarType> dtype);
  /// Brings back those that `set_data` or `torch::load` gave another device or dtype.
  void adopt_moved_buffers();
  /// Those of `buffers()` in its order, and then the late ones.
  std::vector<LiveBuffer> live_buffers() const;
  /// Those of a file of weights: the persistent ones that a model has when it starts afresh.
  std::vector<LiveBuffer> state_dict_buffers() const;
  BatchStatistics& statistics() { return statistics_; }

 private:
  using Positions = std::unordered_map<const c10::TensorImpl*, size_t>;

  void add_module(const torch::nn::Module& module, const std::string& prefix);
  void add(std::vector<ModelTensor>& list, Positions& positions, ModelTensor entry);
  void check_storages();
  std::string near(const std::string& name) const;

  ModulePtr root_;
  std::vector<NamedModule> others_;
  std::vector<ModelTensor> parameters_;
  std::vector<ModelTensor> buffers_;
  Positions parameter_positions_;
  Positions buffer_positions_;
  std::unordered_map<std::string, const c10::TensorImpl*> named_;
  std::map<std::string, size_t> sorted_names_;  ///< Of parameters.
  std::vector<bool> shares_storage_;
  bool casts_buffers_ = false;
  BatchStatistics statistics_;
};

}  // namespace tessera
