// Writing an engine's model as a Hugging Face folder, or its adapters as PEFT's.

#include <torch/torch.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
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
  std::ranges::copy(files::entries_of(model.source->adapter), std::back_inserter(paths));
  std::erase_if(paths, [](const auto& path) { return path.extension() != ".safetensors"; });
  return paths;
}

/// What a folder is to hold, beside the model's companions.
struct Contents {
  const char* config_name;
  std::string config;
  const char* weights_name;
  std::vector<WeightShape> weights;
  at::ScalarType dtype;
};

/// Rank 0's part. No file of the folder is replaced until all are written.
class FolderWriter {
 public:
  FolderWriter(const Decoder& model, const std::filesystem::path& folder, const Contents& contents)
      : model_(model), folder_(folder), dtype_(contents.dtype) {
    if (folder.empty()) throw UsageError("the name of the folder to export to is empty");
    if (model.source) model.source->protect_from(folder);
    for (const std::string_view other : {"config.json", AdapterFolder::kConfig}) {
      if (std::error_code ignored;
          other == contents.config_name || !exists(folder / other, ignored))
        continue;
      throw UsageError(c10::str("'", folder.string(), "' has ", other,
                                ", and a folder with both a ",
                                "model and an adapter loads as their sum; export to another"));
    }
    const auto add_text = [&](const std::filesystem::path& name, const std::string& text,
                              const std::filesystem::path& origin) {
      files::create_folder((folder / name).parent_path());
      files::OutputFile file(folder / name, {origin});
      file.append(std::as_bytes(std::span(text)));
      texts_.push_back(std::move(file));
    };
    if (model.source) {
      for (const auto& [name, file] : model.source->companions) {
        add_text(name, file->read_text(0, file->size()), file->path());
      }
    }
    add_text(contents.config_name, contents.config,
             model.source ? model.source->folder / "config.json" : "");

    std::vector<files::TensorInfo> tensors;
    tensors.reserve(contents.weights.size());
    for (const auto& [name, sizes] : contents.weights) {
      tensors.push_back({name, files::name_of(dtype_, name), sizes});
    }
    weights_.emplace(folder / contents.weights_name, tensors, files::Metadata{{"format", "pt"}},
                     source_weights(model));
  }

  /// In the order of the contents.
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

const Decoder& decoder_of(const Engine& engine, const std::string& caller) {
  if (const auto* model = dynamic_cast<const Decoder*>(engine.module().get())) return *model;
  throw UsageError(caller + ": the engine's model must come from from_pretrained or " +
                   "from_model_config; for any other, use Engine::save_16bit_model");
}

std::map<std::string, Projection*> adapted_layers(const Decoder& model) {
  std::map<std::string, Projection*> layers = projections_of(model);
  std::erase_if(layers, [](const auto& each) { return !each.second->adapter(); });
  return layers;
}

/// Collective, as is `values_of`, which gets the index of one of the weights.
void write_folder(Engine& engine, const Decoder& model, const std::filesystem::path& folder,
                  const Contents& contents, const std::function<at::Tensor(size_t)>& values_of) {
  if (in_trial()) return;
  // As a collective call, so that the other ranks learn of a failure at once.
  const auto on_rank_0 = [&](const std::function<void()>& work) {
    WorldAccess::ranks(engine.world()).order().call({.name = "save_pretrained"}, [&] {
      if (engine.rank() == 0) work();
    });
  };
  std::optional<FolderWriter> writer;
  on_rank_0([&] { writer.emplace(model, folder, contents); });
  for (size_t i = 0; i < contents.weights.size(); ++i) {
    const at::Tensor values = values_of(i);
    on_rank_0([&] { writer->append(contents.weights[i].name, values); });
  }
  on_rank_0([&] { writer->finish(); });
}

/// The layers' own names, as servers expect, unless those would stand for other layers too.
std::set<std::string> targets_for_peft(const Decoder& model) {
  const auto own_name = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
  std::set<std::string> own;
  std::set<std::string> whole;
  for (const auto& [name, layer] : adapted_layers(model)) {
    own.insert(own_name(name));
    whole.insert(name);
  }
  const auto is_named = [&](const auto& each) { return own.contains(own_name(each.first)); };
  return std::ranges::count_if(projections_of(model), is_named) == std::ssize(whole) ? own : whole;
}

}  // namespace
}  // namespace models

void save_pretrained(Engine& engine, const std::filesystem::path& folder,
                     const SavePretrainedOptions& options) {
  using models::Projection;
  const models::Decoder& model = models::decoder_of(engine, "save_pretrained");
  // The engine's dtype gives the very weights that the model computes with. An adapter acts beside
  // its weight, and its sum with that would round away most of what it has learned.
  const std::map<std::string, Projection*> adapted = models::adapted_layers(model);
  const at::ScalarType dtype =
      options.dtype.value_or(adapted.empty() ? engine.dtype() : at::kFloat);
  const models::Contents contents{"config.json", model.config().to_json(models::python_name(dtype)),
                                  "model.safetensors",
                                  models::layout_of(model.config().spec()).weights, dtype};
  models::write_folder(engine, model, folder, contents, [&](size_t index) {
    const std::string& name = contents.weights[index].name;
    at::Tensor values = engine.get_parameter(name);
    const auto found = adapted.find(name.substr(0, name.rfind('.')));
    if (found == adapted.end() || !name.ends_with(".weight")) return values;
    const at::Tensor down = engine.get_parameter(found->first + "." + Projection::kDown);
    const at::Tensor up = engine.get_parameter(found->first + "." + Projection::kUp);
    if (engine.rank() == 0) found->second->merge(values, down, up);
    return values;
  });
}

void save_adapter(Engine& engine, const std::filesystem::path& folder) {
  using models::AdapterFolder;
  const models::Decoder& model = models::decoder_of(engine, "save_adapter");
  const std::map<std::string, models::Projection*> adapted = models::adapted_layers(model);
  if (adapted.empty()) {
    throw UsageError(
        "save_adapter: the model has no adapters; set PretrainedOptions::lora, or call "
        "save_pretrained");
  }
  const std::string config = AdapterFolder::config_for(
      adapted.begin()->second->adapter().value(), model.source ? model.source->folder.string() : "",
      models::targets_for_peft(model),
      std::holds_alternative<models::Gpt2Spec>(model.config().spec()));
  models::Contents contents{
      AdapterFolder::kConfig, config, AdapterFolder::kWeights, {}, at::kFloat};
  std::vector<std::string> names;
  for (const auto& item : model.named_parameters()) {
    const std::string& name = item.key();
    if (name.ends_with(models::Projection::kDown) || name.ends_with(models::Projection::kUp)) {
      contents.weights.push_back(
          {AdapterFolder::stored_name(names.emplace_back(name)), item->sizes().vec()});
    } else if (item->requires_grad()) {
      throw UsageError("save_adapter: \"" + name +
                       "\" trains too, and is no adapter; call save_pretrained");
    }
  }
  models::write_folder(engine, model, folder, contents,
                       [&](size_t index) { return engine.get_parameter(names[index]); });
}

}  // namespace tessera
