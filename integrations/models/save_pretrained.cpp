// Writing an engine's model as a Hugging Face folder.

#include <torch/torch.h>

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "engine/files/safetensors.h"
#include "engine/files/tensors.h"
#include "engine/monitor/trial.h"
#include "engine/world/world_access.h"
#include "integrations/models/decoder.h"
#include "integrations/models/folder.h"
#include "integrations/models/layers.h"
#include "tessera/engine.h"
#include "tessera/error.h"
#include "tessera/language_model.h"

namespace tessera {
namespace models {
namespace {

std::string_view python_name(at::ScalarType dtype) {
  if (dtype == at::kFloat) return "float32";
  if (dtype == at::kHalf) return "float16";
  if (dtype == at::kBFloat16) return "bfloat16";
  throw UsageError(c10::str("save_pretrained: weights cannot be written as ", dtype,
                            "; choose Float, Half or BFloat16"));
}

/// The export is to be no less private than these.
files::Sources source_weights(const Decoder& model) {
  if (!model.source) return {};
  files::Sources paths = files::entries_of(model.source->folder);
  std::erase_if(paths, [](const auto& path) { return path.extension() != ".safetensors"; });
  return paths;
}

/// Rank 0's part. No file of the folder is replaced until all are written.
class FolderWriter {
 public:
  FolderWriter(const Decoder& model, const std::filesystem::path& folder, at::ScalarType dtype)
      : model_(model), folder_(folder), dtype_(dtype) {
    if (folder.empty()) throw UsageError("save_pretrained: the folder's name is empty");
    if (model.source) protect_source(model.source->folder, folder);
    files::create_folder(folder);
    const auto add_text = [&](const std::filesystem::path& name, const std::string& text) {
      files::OutputFile file(folder / name, {model.source ? model.source->folder / name : ""});
      file.append(std::as_bytes(std::span(text)));
      texts_.push_back(std::move(file));
    };
    if (model.source) {
      for (const auto& file : model.source->companions) {
        add_text(file->path().filename(), file->read_text(0, file->size()));
      }
    }
    add_text("config.json", model.config().to_json(python_name(dtype)));

    const WeightLayout layout = layout_of(model.config().spec());
    std::vector<files::TensorInfo> tensors;
    tensors.reserve(layout.weights.size());
    for (const auto& [name, sizes] : layout.weights) {
      tensors.push_back({name, files::name_of(dtype, name), sizes});
    }
    weights_.emplace(folder / "model.safetensors", tensors, files::Metadata{{"format", "pt"}},
                     source_weights(model));
  }

  /// In the order of the model's layout.
  void append(const std::string& name, const at::Tensor& values) {
    const at::Tensor cast = values.to(dtype_).contiguous();
    if (dtype_ == at::kHalf && (cast.isinf() & values.isfinite()).any().item<bool>()) {
      throw UsageError("\"" + name +
                       "\" has values past the range of fp16; write it as bf16 or fp32");
    }
    weights_->append(files::bytes_of(cast));
  }

  void finish() {
    weights_->finish();
    for (files::OutputFile& text : texts_) text.publish();
    if (model_.source) remove_other_companions(folder_, model_.source->companions);
  }

 private:
  const Decoder& model_;
  std::filesystem::path folder_;
  at::ScalarType dtype_;
  std::vector<files::OutputFile> texts_;
  std::optional<files::SafetensorsWriter> weights_;
};

/// By the name of the weight, with the layer's name.
using Adapted = std::map<std::string, std::pair<std::string, const Projection*>>;

Adapted adapted_layers(const Decoder& model) {
  Adapted layers;
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    const auto* projection = item.value()->as<Projection>();
    if (projection == nullptr || !projection->has_adapter()) continue;
    layers[item.key() + ".weight"] = {item.key() + ".", projection};
  }
  return layers;
}

}  // namespace
}  // namespace models

void save_pretrained(Engine& engine, const std::filesystem::path& folder,
                     const SavePretrainedOptions& options) {
  const auto model = std::dynamic_pointer_cast<const models::Decoder>(engine.module());
  if (!model) {
    throw UsageError(
        "save_pretrained: the engine's model must come from from_pretrained or from_model_config; "
        "for any other, use Engine::save_16bit_model");
  }
  // The engine's dtype gives the very weights that the model computes with. An adapter acts beside
  // its weight, and its sum with that would round away most of what it has learned.
  const models::Adapted adapted = models::adapted_layers(*model);
  const at::ScalarType dtype =
      options.dtype.value_or(adapted.empty() ? engine.dtype() : at::kFloat);
  models::python_name(dtype);
  if (in_trial()) return;

  // As a collective call, so that the other ranks learn of a failure at once.
  const auto on_rank_0 = [&](const std::function<void()>& work) {
    WorldAccess::ranks(engine.world()).order().call({.name = "save_pretrained"}, [&] {
      if (engine.rank() == 0) work();
    });
  };
  std::optional<models::FolderWriter> writer;
  on_rank_0([&] { writer.emplace(*model, folder, dtype); });
  const models::WeightLayout layout = models::layout_of(model->config().spec());
  for (const models::WeightShape& weight : layout.weights) {
    const at::Tensor values = engine.get_parameter(weight.name);
    if (const auto found = adapted.find(weight.name); found != adapted.end()) {
      const auto& [prefix, layer] = found->second;
      const at::Tensor down = engine.get_parameter(prefix + models::Projection::kDown);
      const at::Tensor up = engine.get_parameter(prefix + models::Projection::kUp);
      if (engine.rank() == 0) layer->merge(values, down, up);
    }
    on_rank_0([&] { writer->append(weight.name, values); });
  }
  on_rank_0([&] { writer->finish(); });
}

}  // namespace tessera
