#include "integrations/models/folder.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <system_error>

#include "engine/files/deepspeed_checkpoint.h"
#include "integrations/models/same_values.h"
#include "tessera/error.h"

namespace tessera::models {
namespace {

namespace fs = std::filesystem;

/// Older versions of `transformers` saved these tables with the weights.
constexpr std::array<std::string_view, 3> kSavedBuffers = {".attn.bias", ".attn.masked_bias",
                                                           ".rotary_emb.inv_freq"};

constexpr const char* kSameRevision = "take config.json and the weights from the same model";

[[noreturn]] void refuse_folder(const fs::path& path, const std::string& cause,
                                const std::string& remedy) {
  throw UsageError("'" + path.string() + "' " + cause + "; " + remedy);
}

/// A broken link counts, so that opening it reports the damage.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

void require_model_folder(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored)) {
    refuse_folder(folder, "is not a folder",
                  "if it is the name of a model on a hub, download that first, as with "
                  "`hf download NAME --local-dir FOLDER`, and give the folder");
  }
  if (!is_present(folder / "config.json")) files::refuse_deepspeed(folder);
  if (!fs::is_directory(folder, ignored)) {
    refuse_folder(folder, "is a file", "name the folder that holds config.json and the weights");
  }
  if (is_present(folder / "config.json")) return;
  if (is_present(folder / "snapshots")) {
    refuse_folder(folder, "has no config.json", "name one of the folders under its snapshots/");
  }
  refuse_folder(folder, "has no config.json", "name a folder that save_pretrained wrote");
}

ModelConfig read_model_config(const fs::path& folder) {
  require_model_folder(folder);
  try {
    return ModelConfig(Config::from_file(folder / "config.json"));
  } catch (const ConfigError& error) {
    throw UsageError(error.what());
  }
}

fs::path named_weights(const fs::path& folder, const std::string& name) {
  const bool is_safetensors =
      name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
  if (!is_safetensors || fs::path(name).has_parent_path()) {
    refuse_folder(folder / "config.json",
                  "has " + files::excerpt(name) + " as transformers_weights",
                  "name a safetensors file or index that lies beside it");
  }
  return folder / name;
}

/// In the order in which `transformers` looks. A folder may hold other sets of weights too.
fs::path find_weights(const fs::path& folder, const std::string& named) {
  if (!named.empty()) return named_weights(folder, named);
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_present(folder / name)) return folder / name;
  }
  const std::vector<fs::path> entries = files::entries_of(folder);
  const auto with = [&](const char* extension) {
    return std::ranges::find(entries, fs::path(extension), &fs::path::extension);
  };
  if (with(".safetensors") != entries.end()) return folder;
  files::refuse_deepspeed(folder);
  for (const char* extension : {".bin", ".pt", ".pth"}) {
    if (with(extension) == entries.end()) continue;
    refuse_folder(folder,
                  "has " + files::excerpt(with(extension)->filename().string()) +
                      " and no safetensors, and tessera reads no pickles",
                  "convert it in Python: "
                  "transformers.AutoModelForCausalLM.from_pretrained(OLD).save_pretrained(NEW)");
  }
  refuse_folder(folder, "has no model.safetensors", "download the weights too");
}

std::string shape_text(const std::vector<int64_t>& sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) text.append(text.size() > 1 ? ", " : "") += std::to_string(size);
  return text + "]";
}

void check_stored(const fs::path& folder, const files::TensorInfo& stored,
                  const WeightShape& wanted) {
  const std::string has = "has " + files::excerpt(stored.name) + " as ";
  if (stored.dtype != "F32" && stored.dtype != "BF16" && stored.dtype != "F16" &&
      stored.dtype != "F64") {
    refuse_folder(folder, has + stored.dtype, "use the model's unquantized weights");
  }
  if (stored.shape != wanted.sizes) {
    refuse_folder(
        folder, has + shape_text(stored.shape) + " and config.json as " + shape_text(wanted.sizes),
        kSameRevision);
  }
}

std::map<std::string, std::string> match_weights(const fs::path& folder, const WeightLayout& layout,
                                                 const files::WeightFiles& weights) {
  const std::vector<std::string> names = weights.names();
  std::set<std::string> unused(names.begin(), names.end());
  const files::TensorInfo* tied_head = layout.tied ? weights.find(WeightLayout::kHead) : nullptr;
  std::map<std::string, std::string> matches;
  for (const WeightShape& wanted : layout.weights) {
    const files::TensorInfo* stored = weights.find(wanted.name);
    if (stored == nullptr && wanted.name.starts_with(layout.prefix)) {
      stored = weights.find(wanted.name.substr(layout.prefix.size()));
    }
    if (stored == nullptr && &wanted == &layout.weights.front()) stored = tied_head;
    if (stored == nullptr) {
      refuse_folder(folder, "lacks " + files::excerpt(wanted.name), kSameRevision);
    }
    check_stored(folder, *stored, wanted);
    matches.emplace(wanted.name, stored->name);
    unused.erase(stored->name);
  }
  if (tied_head != nullptr && unused.erase(tied_head->name) > 0) {
    check_stored(folder, *tied_head, layout.weights.front());
    if (!hold_same_values(weights, *tied_head,
                          *weights.find(matches.at(layout.weights.front().name)))) {
      refuse_folder(folder,
                    "has a head that differs from the embedding that config.json ties it to",
                    "set tie_word_embeddings to false");
    }
  }
  for (const std::string& name : unused) {
    if (std::ranges::any_of(kSavedBuffers, [&](auto end) { return name.ends_with(end); })) continue;
    refuse_folder(folder, "has " + files::excerpt(name) + ", which config.json's model lacks",
                  kSameRevision);
  }
  return matches;
}

fs::path base_folder(const fs::path& folder, const std::optional<AdapterFolder>& adapter,
                     const fs::path& given) {
  if (!adapter) {
    if (given.empty()) return folder;
    refuse_folder(folder, "holds no adapter, which alone has a base model", "leave the base out");
  }
  if (given.empty() && is_present(folder / "config.json")) return folder;
  const fs::path base = given.empty() ? fs::path(adapter->base) : given;
  std::error_code ignored;
  if (given.empty() && !fs::is_directory(base, ignored)) {
    refuse_folder(
        folder,
        "holds an adapter for " + files::excerpt(adapter->base) + ", which is no folder here",
        "download that model, and give its folder as PretrainedOptions::base or --base-model");
  }
  if (holds_adapter(base) && !fs::equivalent(base, folder, ignored)) {
    refuse_folder(base, "holds an adapter of its own", "give a base model without one");
  }
  return base;
}

void protect_folder(const fs::path& source, const fs::path& target) {
  std::error_code ignored;
  // A path such as "new/../source" leads there only once "new" has been made.
  const fs::path resolved = fs::weakly_canonical(fs::absolute(target, ignored), ignored);
  // The source's files may be links, as in a Hugging Face cache.
  const auto lies_in_target = [&](const fs::path& entry) {
    return fs::is_regular_file(entry, ignored) &&
           fs::equivalent(fs::canonical(entry, ignored).parent_path(), resolved, ignored);
  };
  if (fs::equivalent(source, resolved, ignored) ||
      std::ranges::any_of(files::entries_of(source), lies_in_target)) {
    refuse_folder(target, "holds the model that was loaded, which an export would replace",
                  "export to another folder");
  }
}

}  // namespace

void ModelSource::protect_from(const fs::path& target) const {
  protect_folder(folder, target);
  if (!adapter.empty()) protect_folder(adapter, target);
}

bool holds_adapter(const fs::path& folder) { return is_present(folder / AdapterFolder::kConfig); }

ModelFolder::ModelFolder(const fs::path& folder, const fs::path& base)
    : adapter(holds_adapter(folder) ? std::optional<AdapterFolder>(folder) : std::nullopt),
      source{base_folder(folder, adapter, base)},
      config(read_model_config(source.folder)),
      weights(std::make_shared<const files::WeightFiles>(
          find_weights(source.folder, config.weights_name()))),
      stored_names(match_weights(source.folder, layout_of(config.spec()), *weights)) {
  // An adapter's own tokenizer may have another chat template.
  const bool has_own = adapter && is_present(folder / "tokenizer_config.json");
  source.companions = open_companions(has_own ? folder : source.folder);
  const fs::path generation = source.folder / "generation_config.json";
  if (is_present(generation)) {
    source.companions.emplace(generation.filename(),
                              std::make_shared<const files::InputFile>(generation));
  }
  source.folder = fs::absolute(source.folder);
  if (!adapter) return;
  source.adapter = adapter->path;
  adapted_layers = adapter->layers_in(config.spec());
}

}  // namespace tessera::models
