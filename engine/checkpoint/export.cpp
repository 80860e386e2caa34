// Whole weights into one safetensors file, from a checkpoint or from a live engine.

#include <algorithm>
#include <set>

#include "engine/checkpoint/buffer_state.h"
#include "engine/checkpoint/reader.h"
#include "engine/core.h"
#include "engine/files/tensors.h"
#include "engine/trial.h"
#include "tessera/error.h"

namespace tessera {
namespace {

/// `transformers` refuses a file without it.
const files::Metadata kExportMetadata = {{"format", "pt"}};

/// So that a model that starts afresh takes the buffer as it has become.
void note_changes(files::Metadata& metadata, const std::string& name,
                  checkpoints::Changes changes) {
  if (changes.resized) metadata[checkpoints::kResizedKey + name] = "true";
  if (changes.retyped) metadata[checkpoints::kRetypedKey + name] = "true";
}

void spare_checkpoints(const std::filesystem::path& output) {
  if (!checkpoints::is_own_file(output)) return;
  files::refuse_file(output, "is a part of the checkpoint, or of another",
                     "export under another name");
}

void require_float(at::ScalarType dtype) {
  if (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) return;
  throw UsageError(
      c10::str("weights cannot be written as ", dtype, "; choose Float, Half or BFloat16"));
}

/// So that every tensor is aligned for those who map the file.
void sort_widest_first(auto& tensors, const auto& dtype_of) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [&](const auto& each) { return c10::elementSize(dtype_of(each)); });
}

void append_as(files::SafetensorsWriter& writer, const std::string& name, const at::Tensor& values,
               at::ScalarType dtype) {
  const at::Tensor cast = values.to(dtype).contiguous();
  if (dtype == at::kHalf &&
      cast.isinf().sum().item<int64_t>() > values.isinf().sum().item<int64_t>()) {
    throw UsageError("\"" + name +
                     "\" has values past the range of fp16; write it as bf16 or fp32");
  }
  writer.append(files::bytes_of(cast));
}

}  // namespace

std::vector<std::string> export_weights(const std::filesystem::path& checkpoint,
                                        const std::filesystem::path& output, at::ScalarType dtype) {
  require_float(dtype);
  const std::optional<std::filesystem::path> folder = checkpoints::find_checkpoint(checkpoint);
  if (!folder) {
    throw UsageError("'" + checkpoint.string() +
                     "' has neither manifest.json nor latest; name the folder given to "
                     "save_checkpoint, or one of its tags");
  }
  const checkpoints::Reader reader(*folder);
  spare_checkpoints(output);
  std::set<std::string> weights;
  std::vector<std::string> excluded;
  reader.guarded([&] {
    for (const checkpoints::Json& entry : reader.manifest().at("parameters")) {
      for (const checkpoints::Json& name : entry.at("names"))
        weights.insert(name.get<std::string>());
      if (entry.value("excluded", false)) excluded.push_back(entry.at("names").at(0));
    }
  });
  const checkpoints::Catalogue catalogue = reader.model(0);
  const auto dtype_of = [&](const std::string& name) {
    return weights.contains(name) ? dtype : catalogue.at(name).dtype;
  };
  std::vector<files::TensorInfo> infos;
  files::Metadata metadata = kExportMetadata;
  for (const auto& [name, stored] : catalogue) {
    note_changes(metadata, name, stored.changes);
    infos.push_back({name, files::name_of(dtype_of(name), name), stored.shape.sizes});
  }
  sort_widest_first(infos, [&](const files::TensorInfo& info) { return dtype_of(info.name); });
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
      append_as(writer, info.name, stored.whole(), dtype_of(info.name));
      continue;
    }
    for (const offload::Range& part : all.chunks(checkpoints::kChunkBytes / sizeof(float))) {
      append_as(writer, info.name, stored.read(part), dtype_of(info.name));
    }
  }
  writer.finish();
  return excluded;
}

void Engine::save_16bit_model(const std::filesystem::path& path,
                              std::optional<at::ScalarType> dtype) {
  EngineCore& engine = core();
  if (in_trial()) return;
  const at::ScalarType target = dtype.value_or(this->dtype());
  engine.call_on_model("save_16bit_model", [&] {
    require_float(target);
    std::vector<const ModelTensor*> tensors;
    for (const ModelTensor& each : engine.inventory->parameters()) tensors.push_back(&each);
    const std::vector<checkpoints::LiveBuffer> buffers = checkpoints::first_buffers(engine);
    files::Metadata metadata = kExportMetadata;
    for (const checkpoints::LiveBuffer& each : buffers) {
      tensors.push_back(&each.entry);
      for (const std::string& name : each.entry.names) note_changes(metadata, name, each.changes);
    }
    const auto dtype_of = [&](const ModelTensor* each) {
      return engine.inventory->find(each->tensor) ? target : each->tensor.scalar_type();
    };
    sort_widest_first(tensors, dtype_of);
    std::optional<files::SafetensorsWriter> writer;
    std::vector<files::TensorInfo> infos;
    for (const ModelTensor* each : tensors) {
      for (const std::string& name : each->names) {
        infos.push_back({name, files::name_of(dtype_of(each), name), each->tensor.sizes().vec()});
      }
    }
    if (rank() == 0) {
      const std::filesystem::path file = std::filesystem::absolute(
          path.extension() == ".safetensors" ? path : path / "model.safetensors");
      spare_checkpoints(file);
      files::create_folder(file.parent_path());
      writer.emplace(file, infos, metadata);
    }
    for (const ModelTensor* each : tensors) {
      at::Tensor values;
      if (const std::optional<size_t> index = engine.inventory->find(each->tensor)) {
        const zero::Parameter& parameter = engine.shards->parameters()[*index];
        engine.sequencer().lockstep(parameter.name, [&] {
          values = engine.shards->collect_values(parameter, 0, at::kCPU);
        });
        if (writer) values = parameter.shape(values);
      } else {
        values = each->tensor.detach().cpu();
      }
      for (size_t i = 0; writer && i < each->names.size(); ++i) {
        append_as(*writer, each->name(), values, dtype_of(each));
      }
    }
    if (writer) writer->finish();
  });
}

}  // namespace tessera
