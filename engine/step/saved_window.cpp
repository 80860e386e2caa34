// The batch sizes and an open accumulation window, into a checkpoint and out of it.

#include <algorithm>
#include <climits>

#include "engine/checkpoint/load_plan.h"
#include "engine/checkpoint/save_plan.h"
#include "engine/step/accumulator.h"

namespace tessera {

using checkpoints::Json;
using checkpoints::LoadPlan;
using checkpoints::Reader;

void Accumulator::save(checkpoints::SavePlan& plan, const SaveOptions& /*options*/) {
  require_complete_gradients();
  Json& batch = plan.common["batch"];
  batch = {{"global", batch_.global},
           {"micro", batch_.micro},
           {"accumulation", batch_.accumulation},
           {"changed", batch_.global != configured_.global || batch_.micro != configured_.micro}};
  if (forced_) batch["forced_boundary"] = *forced_;
  if (empty()) {
    if (closing()) batch["closing"] = true;
    return;
  }
  const std::vector<bool> used = sharded_.reducer().complete();
  sharded_.context().finish();
  require_stored_gradients();
  plan.common["window"] = {{"micro_steps", window_.micro_steps},
                           {"awaits_step", window_.awaits_step},
                           {"closing", window_.closing},
                           {"total", window_.total},
                           {"unit", window_.unit}};
  plan.own["window"] = {{"counted", window_.counted}, {"contributed", window_.contributed}};
  for (const zero::Parameter& parameter : sharded_.parameters()) {
    if (!used[parameter.index]) continue;
    plan.add_shard(checkpoints::kGradients + parameter.name, parameter,
                   parameter.unit->gradients());
  }
}

void Accumulator::plan_load(LoadPlan& plan, const Reader& reader, const LoadOptions& options) {
  plan.later([this] { reset(); });
  if (options.load_module_only) return;
  plan_batch(plan, reader);
  if (options.load_optimizer_states) plan_window(plan, reader);
}

// Batch sizes come from the config, unless the saved run had changed them.
void Accumulator::plan_batch(LoadPlan& plan, const Reader& reader) {
  const Json& batch = reader.manifest().at("batch");
  config::BatchSettings sizes = configured_;
  if (batch.at("changed")) {
    const int64_t global = plan.count(batch, "global", 1);
    const int64_t micro =
        reader.ranks() == ranks_ ? plan.count(batch, "micro", 1, INT_MAX) : sizes.micro;
    if (global % (micro * ranks_) == 0) {
      sizes.micro = micro;
      sizes.global = global;
    } else {
      plan.log_later(LogLevel::warning,
                     c10::str("the saved run had changed its batch size to ", global,
                              ", which does not fit these ranks; the config's holds"));
    }
  }
  std::optional<bool> forced;
  if (batch.contains("forced_boundary")) forced = batch["forced_boundary"].get<bool>();
  plan.later([this, sizes, forced, closing = batch.value("closing", false)] {
    force_boundary(forced);
    set_micro_batch_size(sizes.micro);
    set_batch_size(sizes.global);
    if (closing) close();
  });
}

void Accumulator::plan_window(LoadPlan& plan, const Reader& reader) {
  if (!reader.manifest().contains("window")) return;
  const Json& manifest = reader.manifest();
  const Json& batch = manifest.at("batch");
  if (reader.ranks() != ranks_ ||
      (!batch.at("changed") && batch.at("accumulation") != configured_.accumulation)) {
    plan.refuse(
        c10::str("was saved inside an accumulation window of ", plan.count(batch, "accumulation"),
                 " micro-batches on ", reader.ranks(), " ranks"),
        "resume with the same until the next update, and save again; or set "
        "load_optimizer_states to false, which drops that window");
  }
  const Json& saved = manifest["window"];
  const Json& own = manifest.at("ranks").at(sharded_.ranks().rank()).at("window");
  const double rescale = scaler_.rescaling_on_load(plan, reader);
  const Window window{.started = true,
                      .closing = saved.at("closing"),
                      .awaits_step = saved.at("awaits_step"),
                      .counted = own.at("counted"),
                      .contributed = own.at("contributed"),
                      .no_sync = can_hold_gradients(),
                      .micro_steps = plan.count(saved, "micro_steps"),
                      .total = plan.amount(saved, "total"),
                      .unit = plan.amount(saved, "unit")};
  if (window.total > 0 && window.unit == 0) plan.refuse_manifest("has the impossible unit 0");
  std::vector<bool> used(sharded_.parameters().size());
  for (zero::Unit& unit : sharded_.units()) {
    const auto gradient_of = [&](const zero::Parameter* each) {
      return reader.find(checkpoints::kGradients, model_.parameters()[each->index].names);
    };
    if (std::ranges::none_of(unit.parameters, gradient_of)) continue;
    for (const zero::Parameter* parameter : unit.parameters) {
      used[parameter->index] = gradient_of(parameter) != nullptr;
      plan.stream(*parameter, gradient_of(parameter),
                  [&unit, rescale](offload::Range part, const at::Tensor& values) {
                    const at::Tensor scaled = values.to(unit.full_precision()) / rescale;
                    unit.gradients().write(part, scaled.to(unit.gradients().dtype()));
                  });
    }
  }
  plan.later([this, window, used] {
    window_ = window;
    sharded_.reducer().resume(used);
  });
}

}  // namespace tessera
