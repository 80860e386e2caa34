#include "engine/model/weight_io.h"

#include <algorithm>

#include "engine/checkpoint/claims.h"
#include "engine/checkpoint/weight_file.h"
#include "engine/files/tensors.h"
#include "tessera/error.h"

namespace tessera {

using checkpoints::Catalogue;

namespace {

/// Paths may differ between ranks, as for a copy on each machine, and a running job may replace
/// `latest` meanwhile. So they compare this.
struct WeightSource {
  static auto fields(auto& self) { return std::tie(self.checksum, self.missing); }
  bool operator==(const WeightSource&) const = default;

  std::string checksum;
  std::vector<std::string> missing;
};

/// Whether it has weights of its own, and is no folder of checkpoints that they were exported to.
/// In one of Hugging Face's, a `latest` is DeepSpeed's.
bool is_model_folder(const std::filesystem::path& path) {
  const auto has = [&](const char* name) { return !checkpoints::is_missing(path / name); };
  const auto holds_weights = [](const std::filesystem::path& file) {
    return (file.extension() == ".safetensors" && !checkpoints::sequence_of(file)) ||
           file.string().ends_with(".safetensors.index.json");
  };
  return std::ranges::any_of(files::entries_of(path), holds_weights) &&
         !has(checkpoints::kManifest) &&
         (!has(checkpoints::kLatest) || checkpoints::written_in(path).empty());
}

Catalogue renamed(const Catalogue& catalogue, const WeightOptions& options) {
  Catalogue result;
  for (const auto& [name, stored] : catalogue) {
    const auto rule = std::ranges::find_if(
        options.prefixes, [&own = name](const auto& each) { return own.starts_with(each.first); });
    const std::string target =
        rule == options.prefixes.end() ? name : rule->second + name.substr(rule->first.size());
    if (result.emplace(target, stored).second) continue;
    throw UsageError("Engine::load_weights: the prefixes give two tensors the name " +
                     files::excerpt(target) + "; map them apart");
  }
  return result;
}

}  // namespace

LoadReport load_weights(SavedModel& saved, zero::CollectiveOrder& order,
                        const std::filesystem::path& path, const WeightOptions& options,
                        const LogSink& log,
                        const std::function<void(const checkpoints::LoadPlan&)>& carry_out) {
  const std::optional<std::filesystem::path> checkpoint =
      is_model_folder(path) ? std::nullopt : checkpoints::find_checkpoint(path);
  std::optional<checkpoints::Reader> reader;
  if (checkpoint) reader.emplace(*checkpoint);
  const Catalogue catalogue = reader ? reader->model(0) : checkpoints::catalogue_of_files(path);
  checkpoints::LoadPlan plan(checkpoint.value_or(path), log);
  saved.plan_tensors(plan, renamed(catalogue, options),
                     {.strictness = options.strict ? "strict" : nullptr});
  const WeightSource own{reader ? reader->manifest().at("checksum").dump() : "",
                         plan.report.missing};
  if (zero::first_different(order.all_gather("the weights to load", own)) != 0) {
    throw PeerError(
        "Engine::load_weights: the ranks would load different checkpoints or tensors; "
        "give all the same files and prefixes");
  }
  carry_out(plan);
  return std::move(plan.report);
}

void save_weights(const Model& model, zero::ShardedModel& sharded,
                  const std::filesystem::path& path, std::optional<at::ScalarType> dtype,
                  at::ScalarType usual) {
  if (dtype) checkpoints::require_float(*dtype);
  std::vector<const ModelTensor*> tensors;
  for (const ModelTensor& each : model.parameters()) tensors.push_back(&each);
  const std::vector<LiveBuffer> buffers = model.state_dict_buffers();
  files::Metadata metadata = checkpoints::kExportMetadata;
  for (const LiveBuffer& each : buffers) {
    tensors.push_back(&each.entry);
    for (const std::string& name : each.entry.names)
      checkpoints::note_changes(metadata, name, each.changes);
  }
  const auto dtype_of = [&](const ModelTensor* each) {
    const at::ScalarType own = each->tensor.scalar_type();
    return model.find(each->tensor) && (dtype || own != at::kDouble) ? dtype.value_or(usual) : own;
  };
  checkpoints::sort_widest_first(tensors, dtype_of);
  std::optional<files::SafetensorsWriter> writer;
  std::vector<files::TensorInfo> infos;
  for (const ModelTensor* each : tensors) {
    for (const std::string& name : each->names) {
      infos.push_back({name, files::name_of(dtype_of(each), name), each->tensor.sizes().vec()});
    }
  }
  if (sharded.ranks().rank() == 0) {
    const std::filesystem::path file = std::filesystem::absolute(
        path.extension() == ".safetensors" ? path : path / "model.safetensors");
    checkpoints::spare_checkpoints(file);
    files::create_folder(file.parent_path());
    writer.emplace(file, infos, metadata);
  }
  for (const ModelTensor* each : tensors) {
    at::Tensor values;
    if (const std::optional<size_t> index = model.find(each->tensor)) {
      const zero::Parameter& parameter = sharded.parameters()[*index];
      sharded.order().run_collectives(parameter.name, [&] {
        values = sharded.shards().collect_values(parameter, 0, at::kCPU);
      });
      if (writer) values = parameter.shape(values);
    } else {
      values = each->tensor.detach().cpu();
    }
    for (size_t i = 0; writer && i < each->names.size(); ++i) {
      checkpoints::append_as(*writer, each->name(), values, dtype_of(each));
    }
  }
  if (writer) writer->finish();
}

}  // namespace tessera
