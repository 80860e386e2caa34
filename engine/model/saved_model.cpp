#include "engine/model/saved_model.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/model/matching.h"
#include "engine/model/saved_buffers.h"

namespace tessera {

using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::Reader;
using checkpoints::Stored;

namespace {

std::string sample_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t i = 0; i < std::min(kShown, names.size()); ++i) {
    text += (i == 0 ? "" : ", ") + files::excerpt(names[i]);
  }
  return c10::str(names.size(), " (", text, names.size() > kShown ? ", ...)" : ")");
}

/// By parameter, whether its unit has masters on any rank. Each rank makes its own on demand.
std::vector<bool> with_masters(zero::ShardedModel& sharded) {
  std::vector<uint8_t> own;
  for (const zero::Parameter& parameter : sharded.parameters()) {
    own.push_back(parameter.unit->has_masters() ? 1 : 0);
  }
  std::vector<bool> any(own.size());
  for (const std::vector<uint8_t>& theirs : sharded.order().all_gather("the masters", own)) {
    for (size_t i = 0; i < any.size(); ++i) any[i] = any[i] || theirs.at(i) != 0;
  }
  return any;
}

}  // namespace

void SavedModel::save(checkpoints::SavePlan& plan, const SaveOptions& options) {
  const std::vector<bool> mastered = with_masters(sharded_);
  Json& list = plan.common["parameters"] = Json::array();
  for (const zero::Parameter& parameter : sharded_.parameters()) {
    const bool trains = parameter.tensor.requires_grad();
    const ModelTensor& record = model_.parameters()[parameter.index];
    Json& entry = list.emplace_back(Json{{"names", record.names}});
    if (parameter.updated) entry["updated"] = true;
    entry["frozen"] = !trains;
    if (trains != record.trained_at_first) entry["trains"] = trains;
    if (record.unfreeze_at) entry["thaws_at"] = *record.unfreeze_at;
    if (options.exclude_frozen_parameters && !trains && !parameter.updated) {
      entry["excluded"] = true;
      continue;
    }
    if (mastered[parameter.index] && !trains && !parameter.updated) entry["master"] = true;
    zero::Unit& unit = *parameter.unit;
    const std::string name = checkpoints::kWeights + parameter.name;
    if (!unit.has_masters() || unit.has_compact_masters()) {
      plan.add_shard(name, parameter, unit.weights());
      if (unit.has_compact_masters() && mastered[parameter.index]) {
        plan.add_shard(checkpoints::kCorrections + name, parameter, unit.masters());
      }
      continue;
    }
    plan.add_shard(name, parameter, at::kFloat,
                   [&unit](offload::Range part) { return unit.read_values(part, at::kCPU); });
  }
  save_buffers(plan, model_, sharded_.ranks());
}

void SavedModel::plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) {
  Matching matching{.strictness = options.load_module_strict ? "load_module_strict" : nullptr};
  if (!options.load_module_only) matching.exact = plan_freezing(plan, reader);
  for (const Json& entry : reader.manifest().at("parameters")) {
    if (entry.value("excluded", false))
      matching.excused.insert(entry.at("names").at(0).get<std::string>());
  }
  const int rank = checkpoints::counterpart(sharded_.ranks(), reader);
  plan_tensors(plan, tensors_to_load(plan, model_, reader, rank, options.load_module_strict),
               matching);
}

// Takes over what the saved run froze or thawed after it began, and leaves the rest as it began.
std::set<size_t> SavedModel::plan_freezing(LoadPlan& plan, const Reader& reader) {
  std::set<size_t> exact;
  bool told = false;
  for (const Json& entry : reader.manifest().at("parameters")) {
    const std::optional<size_t> index = model_.look_up(entry.at("names").at(0));
    if (!index) continue;
    const ModelTensor& parameter = model_.parameters()[*index];
    const bool trains = entry.value("trains", parameter.trained_at_first);
    int64_t unfreeze_at =
        entry.contains("thaws_at") ? plan.count(entry, "thaws_at", 0, INT64_MAX) : -1;
    // The saved run trained it, and this one's config freezes it for a while.
    if (parameter.unfreeze_at && !trains && !entry.value("frozen", true))
      unfreeze_at = *parameter.unfreeze_at;
    const bool now = parameter.tensor.requires_grad();
    const bool undoes = (now != trains && now != parameter.trained_at_first) ||
                        (parameter.unfreeze_at && !trains && unfreeze_at < 0);
    if (undoes && !std::exchange(told, true)) {
      plan.log_later(LogLevel::notice,
                     "loading undoes the freezing or thawing of \"" + parameter.name() +
                         "\", as the saved run had not done it; to keep it, do it after loading");
    }
    if (unfreeze_at >= 0 || entry.value("master", false)) exact.insert(*index);
    plan.later([=, this, updated = entry.value("updated", false)] {
      const std::array one{*index};
      sharded_.parameters()[*index].updated = updated;
      model_.unfreeze(one);
      if (unfreeze_at >= 0) return model_.freeze(one, unfreeze_at);
      if (!trains) model_.freeze(one, {});
    });
  }
  return exact;
}

void SavedModel::plan_tensors(LoadPlan& plan, checkpoints::Catalogue catalogue,
                              const Matching& matching) {
  LoadReport& report = plan.report;
  const char* strictness = matching.strictness;
  const TiedConflict conflict = strictness != nullptr ? TiedConflict::error : TiedConflict::ignore;
  const auto take = [&](const ModelTensor& tensor, bool needed) {
    std::optional<Stored> found = take_for(tensor, catalogue, conflict, plan.source());
    if (!found && needed)
      (matching.excused.contains(tensor.name()) ? report.excluded : report.missing)
          .push_back(tensor.name());
    return found;
  };
  for (const zero::Parameter& parameter : sharded_.parameters()) {
    const ModelTensor& entry = model_.parameters()[parameter.index];
    const std::optional<Stored> stored = take(entry, /*needed=*/true);
    if (!stored) continue;
    require_fits_parameter(entry, parameter.sizes, *stored, plan.source());
    plan.note_replaced(parameter.index);
    const bool kept = matching.exact.contains(parameter.index);
    plan.stream(parameter, &*stored,
                [&parameter, kept](offload::Range part, const at::Tensor& values) {
                  // A weight that does not train gets no master from this.
                  const bool exact = kept || parameter.tensor.requires_grad() || parameter.updated;
                  parameter.unit->write_values(
                      part, exact ? values : values.to(parameter.unit->plan().dtype));
                });
    plan.later([&parameter] { parameter.tensor.unsafeGetTensorImpl()->bump_version(); });
  }
  for (const LiveBuffer& buffer : model_.live_buffers()) {
    const std::optional<Stored> stored =
        take(buffer.entry, /*needed=*/!buffer.late && buffer.entry.persistent);
    if (stored) plan_buffer(plan, buffer, *stored);
  }
  if (!report.excluded.empty()) {
    plan.log_later(LogLevel::notice, "the checkpoint was saved without frozen parameters, and " +
                                         sample_of(report.excluded) +
                                         " keep their values, which must be the saved run's");
  }
  for (const auto& entry : catalogue) report.unexpected.push_back(entry.first);
  if (strictness == nullptr || (report.missing.empty() && report.unexpected.empty())) return;
  plan.refuse(c10::str("does not fit the model: of the model's tensors it lacks ",
                       sample_of(report.missing), ", and of its own the model lacks ",
                       sample_of(report.unexpected)),
              c10::str("set ", strictness, " to false to load the rest"));
}

}  // namespace tessera
