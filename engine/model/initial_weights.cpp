#include "engine/model/initial_weights.h"

#include "engine/config/nearest.h"
#include "engine/deferred/recipes.h"
#include "engine/model/matching.h"
#include "tessera/error.h"

namespace tessera {

InitialWeights::InitialWeights(const Model& model, const std::filesystem::path& weights,
                               const LogSink& log) {
  if (weights.empty()) return;
  checkpoints::Catalogue unused = checkpoints::catalogue_of_files(weights);
  std::vector<std::string> names;
  names.reserve(unused.size());
  for (const auto& entry : unused) names.push_back(entry.first);
  const auto take = [&](const ModelTensor& tensor) -> const checkpoints::Stored* {
    auto stored = take_for(tensor, unused, TiedConflict::error, weights);
    if (!stored) return nullptr;
    return &stored_.emplace(tensor.tensor.unsafeGetTensorImpl(), std::move(*stored)).first->second;
  };
  std::vector<std::string> missing;
  for (const ModelTensor& parameter : model.parameters()) {
    if (const checkpoints::Stored* stored = take(parameter)) {
      require_fits_parameter(parameter, parameter.tensor.sizes(), *stored, weights);
    } else {
      missing.push_back(parameter.name());
    }
  }
  for (const ModelTensor& buffer : model.buffers()) {
    if (const checkpoints::Stored* stored = take(buffer)) {
      metas_[buffer.tensor.unsafeGetTensorImpl()] = meta_for_buffer(buffer, {}, *stored, weights);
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

TensorMeta InitialWeights::meta_of(const ModelTensor& buffer) const {
  const auto found = metas_.find(buffer.tensor.unsafeGetTensorImpl());
  return found != metas_.end() ? found->second : TensorMeta::of(buffer.tensor);
}

at::Tensor InitialWeights::of(const ModelTensor& tensor) const {
  const auto found = stored_.find(tensor.tensor.unsafeGetTensorImpl());
  if (found != stored_.end()) return found->second.whole();
  return deferred::is_deferred(tensor.tensor) ? deferred::replay(tensor.tensor) : tensor.tensor;
}

}  // namespace tessera
