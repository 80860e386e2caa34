#include "engine/files/weight_files.h"

#include <algorithm>
#include <climits>
#include <system_error>

#include "engine/files/deepspeed_checkpoint.h"
#include "engine/files/json_file.h"

namespace tessera::files {
namespace {

namespace fs = std::filesystem;

// Sorted, and without hidden files such as the "._" twins that macOS leaves in a copy.
std::vector<fs::path> files_ending_in(const fs::path& folder, std::string_view suffix) {
  std::vector<fs::path> found = entries_of(folder);
  std::erase_if(found, [&](const fs::path& entry) {
    const std::string name = entry.filename();
    return !name.ends_with(suffix) || name.starts_with('.');
  });
  return found;
}

// Judged by the text alone, since the files of a Hugging Face cache are links that lead elsewhere.
bool stays_inside(const std::string& file) {
  return !file.empty() && file.size() < PATH_MAX && file.find('\0') == std::string::npos &&
         !file.starts_with('/') && ("/" + file + "/").find("/../") == std::string::npos;
}

// Each file as an index spells it, with the tensors that it should hold.
std::map<std::string, std::vector<std::string>> read_index(const fs::path& index) {
  const nlohmann::json document = parse_json_object(index, read_json_text(InputFile(index)));
  const auto weight_map = document.find("weight_map");
  if (weight_map == document.end() || !weight_map->is_object() || weight_map->empty()) {
    refuse_file(index, "lists no tensors under \"weight_map\"",
                "name a *.safetensors.index.json file, or the model's folder");
  }
  std::map<std::string, std::vector<std::string>> contents;
  for (const auto& entry : weight_map->items()) {
    const auto* file = entry.value().get_ptr<const std::string*>();
    if (file == nullptr || !stays_inside(*file)) {
      refuse_file(index,
                  "maps " + excerpt(entry.key()) + " to " +
                      excerpt(file ? *file : entry.value().dump()) +
                      ", which is not a file inside its folder",
                  "put the files beside the index and list them by name");
    }
    contents[*file].push_back(entry.key());
  }
  return contents;
}

}  // namespace

WeightFiles::WeightFiles(const fs::path& path) : path_(path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    add_folder(path);
  } else if (path.extension() == ".json") {
    add_index(path);
  } else {
    add_file(path);
  }
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> all;
  all.reserve(reader_of_.size());
  for (const auto& entry : reader_of_) all.push_back(entry.first);
  return all;
}

const TensorInfo* WeightFiles::find(std::string_view name) const {
  const auto entry = reader_of_.find(name);
  return entry == reader_of_.end() ? nullptr : readers_[entry->second].find(name);
}

const Metadata& WeightFiles::metadata_beside(const std::string& name) const {
  return readers_[reader_of_.at(name)].metadata();
}

void WeightFiles::read(std::string_view name, int64_t byte_offset,
                       std::span<std::byte> into) const {
  const auto entry = reader_of_.find(name);
  if (entry == reader_of_.end()) {
    refuse_file(path_, "has no tensor " + excerpt(name),
                "check that these are this model's weights");
  }
  const SafetensorsReader& reader = readers_[entry->second];
  reader.read(*reader.find(name), byte_offset, into);
}

void WeightFiles::add_file(const fs::path& file) {
  for (const TensorInfo& tensor : readers_.emplace_back(file).tensors()) {
    const auto [entry, is_new] = reader_of_.emplace(tensor.name, readers_.size() - 1);
    if (is_new) continue;
    refuse_file(file,
                "and '" + readers_[entry->second].path().string() + "' both hold tensor " +
                    excerpt(tensor.name),
                "name one file, or keep only one set of weights in the folder");
  }
}

void WeightFiles::add_folder(const fs::path& folder) {
  const auto indexes = files_ending_in(folder, ".safetensors.index.json");
  if (indexes.size() > 1) {
    refuse_file(folder, "has several *.safetensors.index.json files", "name the one to use");
  }
  if (indexes.size() == 1) {
    // As `transformers` prefers it. A model that is saved over a sharded one leaves those behind.
    const fs::path whole = folder / "model.safetensors";
    const auto lists_whole = [&](const auto& entry) {
      return fs::path(entry.first).lexically_normal() == whole.filename();
    };
    std::error_code ignored;
    const bool superseded = indexes.front().filename() == "model.safetensors.index.json" &&
                            fs::exists(whole, ignored) &&
                            std::ranges::none_of(read_index(indexes.front()), lists_whole);
    return superseded ? add_file(whole) : add_index(indexes.front());
  }
  for (const fs::path& file : files_ending_in(folder, ".safetensors")) add_file(file);
  if (readers_.empty()) {
    refuse_deepspeed(folder);
    refuse_file(
        folder, "has no *.safetensors file",
        "check the path and its permissions, or convert .bin and .pt weights to safetensors");
  }
}

void WeightFiles::add_index(const fs::path& index) {
  std::map<fs::path, size_t> opened;
  for (const auto& [spelling, listed] : read_index(index)) {
    const fs::path file = index.parent_path() / fs::path(spelling).lexically_normal();
    const auto [place, is_new] = opened.emplace(file, readers_.size());
    if (is_new) add_file(file);
    for (const std::string& name : listed) {
      if (readers_[place->second].find(name) != nullptr) continue;
      refuse_file(file,
                  "lacks tensor " + excerpt(name) + ", which '" + index.string() + "' places in it",
                  "take the index and the files from the same revision");
    }
  }
}

}  // namespace tessera::files
