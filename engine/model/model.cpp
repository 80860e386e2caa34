#include "engine/model/model.h"

#include <torch/nn/module.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "engine/config/nearest.h"
#include "engine/model/python_state.h"
#include "engine/model/tied_names.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// Whether the module's own class name has `word` as a whole word: "RMSNormImpl" has "Norm", and
/// "NormalizingFlow" does not.
bool class_has(const torch::nn::Module& module, std::string_view word) {
  std::string name = module.name().substr(0, module.name().find('<'));
  name = name.substr(name.rfind(':') + 1);
  for (size_t at = name.find(word); at != std::string::npos; at = name.find(word, at + 1)) {
    if (std::islower(static_cast<unsigned char>(name[at + word.size()])) == 0) return true;
  }
  return false;
}

void check_trainable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const auto&... parts) {
    throw UsageError(c10::str("the parameter \"", name, "\" ", parts...));
  };
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype != at::kDouble && dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16) {
    refuse("is ", dtype, ", which tessera cannot train; convert it to Float, or register it as a ",
           "buffer if it does not train");
  }
  if (tensor.layout() != at::kStrided) refuse("is sparse; convert it with to_dense()");
  if (tensor.is_meta()) refuse("is on the meta device; build it with tessera::build_deferred");
  if (!tensor.is_leaf()) refuse("is computed from another tensor; detach it when you register it");
}

/// The bytes of its storage from its first element to its last.
std::pair<int64_t, int64_t> extent_of(const at::Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  return {tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()};
}

}  // namespace

Model::Model(ModulePtr root, std::vector<NamedModule> others)
    : root_(std::move(root)), others_(std::move(others)) {
  if (!root_) throw UsageError("the model is null; construct it first");
  add_module(*root_, "");
  for (const NamedModule& each : others_) {
    if (!each.module || each.name.empty()) {
      throw UsageError("each of EngineOptions::modules needs a name and a module");
    }
    add_module(*each.module, each.name + ".");
  }
  const auto name_twice = [&](const torch::nn::Module& module, const std::string& prefix) {
    for (const auto& [first, second] : second_names_in(module)) {
      if (const auto index = look_up(prefix + first))
        parameters_[*index].second_name = prefix + second;
    }
  };
  name_twice(*root_, "");
  for (const NamedModule& each : others_) name_twice(*each.module, each.name + ".");
  for (ModelTensor& buffer : buffers_) buffer.first_sizes = buffer.tensor.sizes().vec();
  check_storages();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    for (const std::string& name : parameters_[i].names) sorted_names_.emplace(name, i);
  }
}

void Model::add_module(const torch::nn::Module& module, const std::string& prefix) {
  const auto buffers = module.named_buffers(/*recurse=*/false);
  const bool statistics = buffers.contains("running_mean");
  const auto* python = dynamic_cast<const PythonState*>(&module);
  auto parameters = module.named_parameters(/*recurse=*/false);
  if (python != nullptr) {
    for (const auto& [name, tensor] : python->tied_parameters) parameters.insert(name, tensor);
  }
  for (const auto& item : parameters) {
    ModelTensor entry{.tensor = item.value(), .names = {prefix + item.key()}};
    if (at::isIntegralType(entry.tensor.scalar_type(), /*includeBool=*/true)) {
      add(buffers_, buffer_positions_, std::move(entry));
      continue;
    }
    check_trainable(entry.name(), entry.tensor);
    if (item.key().find("bias") != std::string::npos) entry.kinds.push_back(ParameterKind::bias);
    if (class_has(module, "Norm")) entry.kinds.push_back(ParameterKind::norm);
    if (class_has(module, "Embedding")) entry.kinds.push_back(ParameterKind::embedding);
    entry.with_statistics = statistics;
    add(parameters_, parameter_positions_, std::move(entry));
  }
  for (const auto& item : buffers) {
    add(buffers_, buffer_positions_,
        {.tensor = item.value(),
         .names = {prefix + item.key()},
         .with_statistics = item.key() == "running_mean" || item.key() == "running_var",
         .persistent = python == nullptr || !python->non_persistent_buffers.contains(item.key())});
  }
  for (const auto& child : module.named_children()) {
    add_module(*child.value(), prefix + child.key() + ".");
  }
}

void Model::add(std::vector<ModelTensor>& list, Positions& positions, ModelTensor entry) {
  if (!named_.emplace(entry.name(), entry.tensor.unsafeGetTensorImpl()).second) {
    throw UsageError("two tensors are named \"" + entry.name() + "\"; rename a module");
  }
  const auto [position, fresh] = positions.emplace(entry.tensor.unsafeGetTensorImpl(), list.size());
  if (fresh) return list.push_back(std::move(entry));
  ModelTensor& first = list[position->second];
  first.names.push_back(entry.name());
  first.kinds.insert(first.kinds.end(), entry.kinds.begin(), entry.kinds.end());
}

void Model::check_storages() {
  std::map<const c10::StorageImpl*, std::vector<size_t>> users;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    users[parameters_[i].tensor.storage().unsafeGetStorageImpl()].push_back(i);
  }
  shares_storage_.resize(parameters_.size());
  for (const auto& [storage, sharers] : users) {
    std::vector<std::pair<std::pair<int64_t, int64_t>, size_t>> extents;
    for (const size_t i : sharers) {
      shares_storage_[i] = sharers.size() > 1;
      const at::Tensor& tensor = parameters_[i].tensor;
      // Slices that interleave, such as columns, have overlapping extents and do not touch.
      if (tensor.is_non_overlapping_and_dense() && tensor.numel() > 0) {
        extents.emplace_back(extent_of(tensor), i);
      }
    }
    std::ranges::sort(extents);
    // Of all so far, and of those that train: where the one that reaches furthest ends, and which.
    std::pair<int64_t, size_t> any;
    std::pair<int64_t, size_t> trained;
    for (const auto& [extent, i] : extents) {
      const bool trains = parameters_[i].tensor.requires_grad();
      if (const auto [end, j] = trains ? any : trained; end > extent.first) {
        throw UsageError("the parameters \"" + parameters_[j].name() + "\" and \"" +
                         parameters_[i].name() + "\" are two tensors over the same memory, as " +
                         "after set_data; to tie them, register or use one tensor in both places");
      }
      any = std::max(any, {extent.second, i});
      if (trains) trained = std::max(trained, {extent.second, i});
    }
  }
}

bool Model::is_buffer(const at::Tensor& tensor) const {
  return buffer_positions_.contains(tensor.unsafeGetTensorImpl());
}

const ModelTensor* Model::first_fp64_parameter() const {
  const auto found = std::ranges::find(parameters_, at::kDouble,
                                       [](const auto& each) { return each.tensor.scalar_type(); });
  return found != parameters_.end() ? &*found : nullptr;
}

std::optional<size_t> Model::find(const at::Tensor& parameter) const {
  const auto found = parameter_positions_.find(parameter.unsafeGetTensorImpl());
  if (found == parameter_positions_.end()) return {};
  return found->second;
}

std::optional<size_t> Model::look_up(const std::string& name) const {
  const auto tensor = named_.find(name);
  if (tensor == named_.end() || !parameter_positions_.contains(tensor->second)) return {};
  return parameter_positions_.at(tensor->second);
}

size_t Model::find(const std::string& name) const {
  if (const std::optional<size_t> index = look_up(name)) return *index;
  throw UsageError("there is no parameter \"" + name + "\"" + near(name));
}

std::vector<size_t> Model::select(std::span<const std::string> patterns,
                                  const std::function<void(const std::string&)>& on_miss) const {
  std::vector<size_t> indices;
  for (const std::string& pattern : patterns) {
    const size_t before = indices.size();
    // Only names that start as the pattern does can fit it.
    const std::string start = pattern.substr(0, pattern.find_first_of("*?"));
    const auto take_from = [&](const std::string& prefix) {
      for (auto each = sorted_names_.lower_bound(prefix);
           each != sorted_names_.end() && each->first.starts_with(prefix); ++each) {
        if (fitting_part(pattern, each->first)) indices.push_back(each->second);
      }
    };
    take_from(start == pattern ? start + "." : start);
    if (const auto index = start == pattern ? look_up(pattern) : std::nullopt) {
      indices.push_back(*index);
    }
    if (indices.size() == before) {
      on_miss("the pattern \"" + pattern + "\" fits no parameter" + near(pattern));
    }
  }
  std::ranges::sort(indices);
  indices.erase(std::ranges::unique(indices).begin(), indices.end());
  return indices;
}

std::vector<size_t> Model::select(const std::string& operation,
                                  std::span<const std::string> patterns) const {
  return select(patterns,
                [&](const std::string& miss) { throw UsageError(operation + ": " + miss); });
}

void Model::require_known_parameters() const {
  tree().for_each([&](const torch::nn::Module& module, const std::string& prefix) {
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      if (at::isIntegralType(item->scalar_type(), /*includeBool=*/true)) continue;
      const std::optional<size_t> index = look_up(prefix + item.key());
      if (index && parameters_[*index].tensor.is_same(item.value())) continue;
      throw UsageError(c10::str(
          "the parameter \"", prefix, item.key(), "\" was ", index ? "replaced" : "added",
          " after Engine::initialize, so this engine would neither train nor save it; change the ",
          "model before initialize, or call Engine::destroy and initialize a new engine"));
    }
  });
}

std::string Model::near(const std::string& name) const {
  std::vector<std::string> names;
  for (const ModelTensor& each : parameters_) {
    names.insert(names.end(), each.names.begin(), each.names.end());
  }
  constexpr size_t kSuggestions = 3;
  const std::vector<std::string> nearest = config::nearest(name, names, kSuggestions);
  return nearest.empty() ? "" : "; the nearest names are " + c10::Join(", ", nearest);
}

std::vector<std::string> Model::describe() const {
  std::vector<std::string> lines;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const ModelTensor& each : *list) {
      const at::Tensor& tensor = each.tensor;
      std::string line = c10::str(list == &buffers_ ? "buffer " : "parameter ",
                                  c10::Join(" = ", each.names), " ", tensor.sizes());
      if (list == &buffers_) {
        line += c10::str(" ", tensor.scalar_type());
      } else {
        if (tensor.scalar_type() == at::kDouble) line += " Double";
        if (!tensor.is_contiguous()) line += c10::str(" with strides ", tensor.strides());
        if (!tensor.requires_grad()) line += " frozen";
      }
      lines.push_back(std::move(line));
    }
  }
  return lines;
}

}  // namespace tessera
