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

std::vector<Projection*> adapter_targets(Decoder& model, const std::vector<std::string>& targets) {
  std::vector<Projection*> chosen;
  std::set<std::string> unmatched(targets.begin(), targets.end());
  std::set<std::string> known;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    auto* projection = item.value()->as<Projection>();
    if (projection == nullptr) continue;
    const std::string name = "." + item.key();
    known.insert(name.substr(name.rfind('.') + 1));
    bool wanted = targets.empty() && item.key() != "lm_head";
    for (const std::string& target : targets) {
      if (!name.ends_with("." + target)) continue;
      wanted = true;
      unmatched.erase(target);
    }
    if (wanted) chosen.push_back(projection);
  }
  if (unmatched.empty()) return chosen;
  throw UsageError(c10::str("LoraOptions::targets: no linear layer is named \"", *unmatched.begin(),
                            "\"; this model has ", c10::Join(", ", known)));
}

void add_adapters(const std::shared_ptr<Decoder>& model, const PretrainedOptions& options) {
  if (!options.lora) return;
  constexpr int64_t kMaxRank = 1 << 14;
  const LoraOptions& lora = *options.lora;
  if (lora.rank < 1 || lora.rank > kMaxRank || !std::isfinite(lora.alpha) || lora.alpha <= 0) {
    throw UsageError(c10::str("LoraOptions: the rank must be from 1 to ", kMaxRank,
                              " and alpha above 0, not ", lora.rank, " and ", lora.alpha));
  }
  const std::vector<Projection*> targets = adapter_targets(*model, lora.targets);
  for (const at::Tensor& weight : model->parameters()) weight.set_requires_grad(false);
  const auto add = [&] {
    for (Projection* target : targets) {
      target->add_adapter(lora.rank, lora.alpha / static_cast<double>(lora.rank));
    }
    return model;
  };
  options.deferred ? build_deferred(add) : add();
}

}  // namespace
}  // namespace models

std::shared_ptr<LanguageModel> from_pretrained(const std::filesystem::path& folder,
                                               const PretrainedOptions& options) {
  const models::ModelFolder opened(folder);
  const auto model = build_deferred([&] { return models::construct(opened.config, options); });
  model->source = {.folder = opened.path, .companions = opened.companions};
  for (const auto& item : model->named_parameters()) {
    const auto read = [weights = opened.weights, name = opened.stored_names.at(item.key())] {
      return models::read_weight(*weights, name);
    };
    item.value().set_data(options.deferred ? deferred::sourced(item.value(), read) : read());
  }
  models::add_adapters(model, options);
  return model;
}

std::shared_ptr<LanguageModel> from_model_config(const Config& config,
                                                 const PretrainedOptions& options) {
  const models::ModelConfig read(config);
  const auto build = [&] { return models::construct(read, options); };
  const auto model = options.deferred ? build_deferred(build) : build();
  models::add_adapters(model, options);
  return model;
}

}  // namespace tessera
