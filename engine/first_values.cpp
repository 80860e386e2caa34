#include "engine/first_values.h"

#include "engine/checkpoint/matching.h"
#include "engine/config/nearest.h"
#include "engine/modules/recipes.h"
#include "tessera/error.h"

namespace tessera {

FirstValues::FirstValues(const Inventory& inventory, const std::filesystem::path& weights,
                         const LogSink& log) {
  if (weights.empty()) return;
  checkpoints::Catalogue unused = checkpoints::catalogue_of_files(weights);
  std::vector<std::string> names;
  names.reserve(unused.size());
  for (const auto& entry : unused) names.push_back(entry.first);
  const auto take = [&](const ModelTensor& tensor) -> const checkpoints::Stored* {
    auto stored = checkpoints::take_for(tensor, unused, checkpoints::Rivals::refused, weights);
    if (!stored) return nullptr;
    return &stored_.emplace(tensor.tensor.unsafeGetTensorImpl(), std::move(*stored)).first->second;
  };
  std::vector<std::string> missing;
  for (const ModelTensor& parameter : inventory.parameters()) {
    if (const checkpoints::Stored* stored = take(parameter)) {
      checkpoints::require_fits_parameter(parameter, parameter.tensor.sizes(), *stored, weights);
    } else {
      missing.push_back(parameter.name());
    }
  }
  for (const ModelTensor& buffer : inventory.buffers()) {
    if (const checkpoints::Stored* stored = take(buffer)) {
      forms_[buffer.tensor.unsafeGetTensorImpl()] =
          checkpoints::form_for_buffer(buffer, {}, *stored, weights);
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
                                 "model lacks, such as ", files::excerpt(unused.begin()->first)));
}

Form FirstValues::form_of(const ModelTensor& buffer) const {
  const auto found = forms_.find(buffer.tensor.unsafeGetTensorImpl());
  return found != forms_.end() ? found->second : Form::of(buffer.tensor);
}

at::Tensor FirstValues::of(const ModelTensor& tensor) const {
  const auto found = stored_.find(tensor.tensor.unsafeGetTensorImpl());
  if (found != stored_.end()) return found->second.whole();
  return deferred::is_deferred(tensor.tensor) ? deferred::replay(tensor.tensor) : tensor.tensor;
}

}  // namespace tessera
