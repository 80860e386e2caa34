// Building a model from a Hugging Face folder or config.

#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "engine/deferred/sourced.h"
#include "engine/files/tensors.h"
#include "integrations/models/folder.h"
#include "integrations/models/gpt.h"
#include "integrations/models/layers.h"
#include "integrations/models/llama.h"
#include "tessera/deferred.h"
#include "tessera/error.h"
#include "tessera/language_model.h"
#include "zero/intercept/intercept.h"

namespace tessera {
namespace models {
namespace {

std::shared_ptr<Decoder> construct(ModelConfig config, const PretrainedOptions& options) {
  if (!options.dropout) config.turn_off_dropout();
  if (std::holds_alternative<Gpt2Spec>(config.spec())) {
    return std::make_shared<Gpt>(config, options.recompute);
  }
  return std::make_shared<Llama>(config, options.recompute);
}

at::Tensor read_weight(const files::WeightFiles& weights, const std::string& name) {
  const zero::PauseInterception pause;  // The caller may be inside build_deferred.
  const files::TensorInfo& info = *weights.find(name);
  const at::Tensor values = at::empty(info.shape, files::dtype_named(info.dtype).value());
  weights.read(name, 0, files::bytes_of(values));
  return values.to(at::kFloat);
}

std::set<std::string> adapter_targets(const Decoder& model,
                                      const std::vector<std::string>& targets) {
  std::set<std::string> chosen;
  std::set<std::string> unmatched(targets.begin(), targets.end());
  std::set<std::string> known;
  for (const auto& [name, projection] : projections_of(model)) {
    known.insert(name.substr(name.rfind('.') + 1));
    if (targets.empty() && name != "lm_head") chosen.insert(name);
    for (const std::string& target : targets) {
      if (!("." + name).ends_with("." + target)) continue;
      chosen.insert(name);
      unmatched.erase(target);
    }
  }
  if (unmatched.empty()) return chosen;
  throw UsageError(c10::str("LoRA's targets: no linear layer is named \"", *unmatched.begin(),
                            "\"; this model has ", c10::Join(", ", known)));
}

void add_adapters(const std::shared_ptr<Decoder>& model, const std::set<std::string>& layers,
                  AdapterShape shape, const PretrainedOptions& options) {
  if (!options.dropout) shape.dropout = 0;
  for (const at::Tensor& weight : model->parameters()) weight.set_requires_grad(false);
  const auto add = [&] {
    // In the model's order, which decides their random numbers.
    for (const auto& item : model->named_modules("", /*include_self=*/false)) {
      if (layers.contains(item.key())) item.value()->as<Projection>()->add_adapter(shape);
    }
    return model;
  };
  options.deferred ? build_deferred(add) : add();
}

void add_new_adapters(const std::shared_ptr<Decoder>& model, const PretrainedOptions& options) {
  if (!options.lora) return;
  const auto& [rank, alpha, targets, dropout] = *options.lora;
  if (rank < 1 || rank > AdapterShape::kMaxRank || !std::isfinite(alpha) || alpha <= 0) {
    throw UsageError(c10::str("LoRA: the rank must be from 1 to ", AdapterShape::kMaxRank,
                              " and alpha above 0, not ", rank, " and ", alpha));
  }
  if (!(dropout >= 0 && dropout < 1)) {
    throw UsageError(c10::str("LoRA: the dropout must be at least 0 and below 1, not ", dropout));
  }
  add_adapters(model, adapter_targets(*model, targets), {rank, alpha, dropout}, options);
}

}  // namespace
}  // namespace models

std::shared_ptr<LanguageModel> from_pretrained(const std::filesystem::path& folder,
                                               const PretrainedOptions& options) {
  const models::ModelFolder opened(folder, options.base);
  if (opened.adapter && options.lora) {
    throw UsageError("'" + folder.string() + "' holds an adapter already; leave out the LoRA " +
                     "options to go on training it, or give the folder of its base model");
  }
  const auto model = build_deferred([&] { return models::construct(opened.config, options); });
  model->source = opened.source;
  if (opened.adapter)
    models::add_adapters(model, opened.adapted_layers, opened.adapter->shape, options);
  for (const auto& item : model->named_parameters()) {
    const auto stored = opened.stored_names.find(item.key());
    const bool is_base = stored != opened.stored_names.end();
    const auto read = [weights = is_base ? opened.weights : opened.adapter.value().weights,
                       name = is_base ? stored->second
                                      : models::AdapterFolder::stored_name(item.key())] {
      return models::read_weight(*weights, name);
    };
    item.value().set_data(options.deferred ? deferred::sourced(item.value(), read) : read());
  }
  models::add_new_adapters(model, options);
  return model;
}

std::shared_ptr<LanguageModel> from_model_config(const Config& config,
                                                 const PretrainedOptions& options) {
  const models::ModelConfig read(config);
  const auto build = [&] { return models::construct(read, options); };
  const auto model = options.deferred ? build_deferred(build) : build();
  models::add_new_adapters(model, options);
  return model;
}

}  // namespace tessera
