#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tessera/engine.h"

namespace tessera {

/// Whether `pattern` fits all of `text`. `*` stands for any text and `?` for one character.
bool fits(std::string_view pattern, std::string_view text);

/// The outermost of `name` and the modules above it that `pattern` fits.
std::optional<std::string> fitting_part(std::string_view pattern, const std::string& name);

struct ModelTensor {
  const std::string& name() const { return names.front(); }

  at::Tensor tensor;
  std::vector<std::string> names;  ///< Several if it is tied.
  std::vector<ParameterKind> kinds = {};
  /// Its module keeps running statistics. For a buffer: it is one of them.
  bool with_statistics = false;
  std::string second_name = {};           ///< One that files may have for it. See `TiedNames`.
  std::vector<int64_t> first_sizes = {};  ///< A buffer's, when the engine took it.
};

/// The tensors of an engine's modules, each once, in the order of the module tree.
class Inventory {
 public:
  /// Throws `UsageError` for a parameter that tessera cannot train.
  Inventory(const ModulePtr& model, std::span<const NamedModule> modules);

  const std::vector<ModelTensor>& parameters() const { return parameters_; }
  /// Integer parameters are among these.
  const std::vector<ModelTensor>& buffers() const { return buffers_; }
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

  /// One line for each tensor, for ranks to compare.
  std::vector<std::string> describe() const;

 private:
  using Positions = std::unordered_map<const c10::TensorImpl*, size_t>;

  void add_module(const torch::nn::Module& module, const std::string& prefix);
  void add(std::vector<ModelTensor>& list, Positions& positions, ModelTensor entry);
  void check_storages();
  std::string near(const std::string& name) const;

  std::vector<ModelTensor> parameters_;
  std::vector<ModelTensor> buffers_;
  Positions parameter_positions_;
  Positions buffer_positions_;
  std::unordered_map<std::string, const c10::TensorImpl*> named_;
  std::map<std::string, size_t> sorted_names_;  ///< Of parameters.
  std::vector<bool> shares_storage_;
};

}  // namespace tessera
