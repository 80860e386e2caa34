#include "engine/first_values.h"

#include <ATen/ops/empty.h>

#include <set>

#include "engine/config/nearest.h"
#include "engine/files/tensors.h"
#include "engine/modules/recipes.h"
#include "tessera/error.h"

namespace tessera {

FirstValues::FirstValues(const Inventory& inventory, const std::filesystem::path& weights,
                         const LogSink& log) {
  if (weights.empty()) return;
  const std::vector<std::string> names = files_.emplace(weights).names();
  std::set<std::string> unused(names.begin(), names.end());
  std::vector<std::string> missing;
  for (const auto* list : {&inventory.parameters(), &inventory.buffers()}) {
    for (const ModelTensor& tensor : *list) {
      for (const std::string& name : tensor.names) unused.erase(name);
      const files::TensorInfo* info = find(tensor);
      if (info == nullptr && list == &inventory.parameters()) missing.push_back(tensor.name());
      if (info == nullptr) continue;
      if (!files::dtype_named(info->dtype) ||
          at::IntArrayRef(info->shape) != tensor.tensor.sizes()) {
        throw FileError(c10::str(weights.string(), " has \"", info->name, "\" as ", info->dtype,
                                 at::IntArrayRef(info->shape), " and the model as ",
                                 tensor.tensor.scalar_type(), tensor.tensor.sizes(),
                                 "; build the model that these weights are for"));
      }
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

const files::TensorInfo* FirstValues::find(const ModelTensor& tensor) const {
  for (const std::string& name : tensor.names) {
    if (const files::TensorInfo* info = files_ ? files_->find(name) : nullptr) return info;
  }
  return nullptr;
}

at::Tensor FirstValues::of(const ModelTensor& tensor) const {
  if (const files::TensorInfo* info = find(tensor)) {
    at::Tensor values = at::empty(info->shape, *files::dtype_named(info->dtype));
    files_->read(info->name, 0, files::bytes_of(values));
    return values;
  }
  return deferred::is_deferred(tensor.tensor) ? deferred::replay(tensor.tensor) : tensor.tensor;
}

}  // namespace tessera
