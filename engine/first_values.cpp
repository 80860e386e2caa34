#include "engine/first_values.h"

#include <set>

#include "engine/config/nearest.h"
#include "engine/files/tensors.h"
#include "engine/modules/recipes.h"
#include "tessera/error.h"

namespace tessera {

FirstValues::FirstValues(const Inventory& inventory, const std::filesystem::path& weights,
                         const LogSink& log) {
  if (weights.empty()) return;
  stored_ = checkpoints::catalogue_of_files(weights);
  std::vector<std::string> names;
  names.reserve(stored_.size());
  for (const auto& entry : stored_) names.push_back(entry.first);
  std::set<std::string> unused(names.begin(), names.end());
  std::vector<std::string> missing;
  for (const auto* list : {&inventory.parameters(), &inventory.buffers()}) {
    for (const ModelTensor& tensor : *list) {
      for (const std::string& name : tensor.names) unused.erase(name);
      const checkpoints::Stored* stored = find(tensor);
      if (stored == nullptr && list == &inventory.parameters()) missing.push_back(tensor.name());
      if (stored == nullptr) continue;
      stored->verify({0, stored->shape.numel()});
      const at::IntArrayRef sizes = stored->shape.sizes;
      if (sizes == tensor.tensor.sizes()) continue;
      throw FileError(c10::str(weights.string(), " has \"", tensor.name(), "\" as ",
                               files::name_of(stored->dtype, tensor.name()), sizes,
                               " and the model as ", tensor.tensor.scalar_type(),
                               tensor.tensor.sizes(),
                               "; build the model that these weights are for"));
    }
  }
  if (!missing.empty()) {
    const std::vector<std::string> near = config::nearest(missing.front(), names, 1);
    throw FileError(c10::str(weights.string(), " lacks ", missing.size(), " of the model's ",
                             "parameters, such as \"", missing.front(), "\"",
                             near.empty() ? "" : " (it has " + files::excerpt(near.front()) + ")",
                             "; give the model the file's names"));
  }
  if (unused.empty()) return;
  log(LogLevel::notice, c10::str(weights.string(), " has ", unused.size(), " tensors that the ",
                                 "model lacks, such as ", files::excerpt(*unused.begin())));
}

const checkpoints::Stored* FirstValues::find(const ModelTensor& tensor) const {
  for (const std::string& name : tensor.names) {
    if (const auto found = stored_.find(name); found != stored_.end()) return &found->second;
  }
  return nullptr;
}

at::Tensor FirstValues::of(const ModelTensor& tensor) const {
  if (const checkpoints::Stored* stored = find(tensor)) return stored->whole();
  return deferred::is_deferred(tensor.tensor) ? deferred::replay(tensor.tensor) : tensor.tensor;
}

}  // namespace tessera
