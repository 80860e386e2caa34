#include <set>

#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/weight_file.h"
#include "engine/files/tensors.h"
#include "offload/compute.h"
#include "tessera/checkpoints.h"
#include "tessera/error.h"

namespace tessera {

std::vector<std::string> export_weights(const std::filesystem::path& checkpoint,
                                        const std::filesystem::path& output,
                                        std::optional<at::ScalarType> dtype) {
  if (dtype) checkpoints::require_float(*dtype);
  const std::optional<std::filesystem::path> folder = checkpoints::find_checkpoint(checkpoint);
  if (!folder) {
    throw UsageError("'" + checkpoint.string() +
                     "' has neither manifest.json nor latest; name the folder given to "
                     "save_checkpoint, or one of its tags");
  }
  const checkpoints::Reader reader(*folder);
  checkpoints::spare_checkpoints(output);
  std::set<std::string> weights;
  std::vector<std::string> excluded;
  reader.guarded([&] {
    for (const checkpoints::Json& entry : reader.manifest().at("parameters")) {
      for (const checkpoints::Json& name : entry.at("names"))
        weights.insert(name.get<std::string>());
      if (entry.value("excluded", false)) excluded.push_back(entry.at("names").at(0));
    }
  });
  checkpoints::Catalogue catalogue = reader.model(0);
  reader.guarded([&] {
    for (const checkpoints::Json& entry : reader.manifest().at("buffers")) {
      if (entry.value("persistent", true)) continue;
      for (const checkpoints::Json& name : entry.at("names"))
        catalogue.erase(name.get<std::string>());
    }
  });
  const auto dtype_of = [&](const std::string& name) {
    const at::ScalarType stored = catalogue.at(name).dtype;
    return weights.contains(name) ? dtype.value_or(offload::full_precision(stored)) : stored;
  };
  std::vector<files::TensorInfo> infos;
  files::Metadata metadata = checkpoints::kExportMetadata;
  for (const auto& [name, stored] : catalogue) {
    checkpoints::note_changes(metadata, name, stored.changes);
    infos.push_back({name, files::name_of(dtype_of(name), name), stored.shape.sizes});
  }
  checkpoints::sort_widest_first(
      infos, [&](const files::TensorInfo& info) { return dtype_of(info.name); });
  files::Sources sources = {*folder / checkpoints::kManifest};
  for (int rank = 0; rank < reader.ranks(); ++rank) {
    sources.push_back(*folder / checkpoints::shard_name(rank, reader.parsed().sequence()));
  }
  files::SafetensorsWriter writer(output, infos, metadata, sources);
  for (const files::TensorInfo& info : infos) {
    const checkpoints::Stored& stored = catalogue.at(info.name);
    const offload::Range all{0, stored.shape.numel()};
    stored.verify(all);
    if (!stored.shape.order.empty()) {
      checkpoints::append_as(writer, info.name, stored.whole(), dtype_of(info.name));
      continue;
    }
    for (const offload::Range& part : all.chunks(checkpoints::kChunkBytes / sizeof(float))) {
      checkpoints::append_as(writer, info.name, stored.read(part), dtype_of(info.name));
    }
  }
  writer.finish();
  return excluded;
}

}  // namespace tessera
