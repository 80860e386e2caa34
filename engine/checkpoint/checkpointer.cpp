#include "engine/checkpoint/checkpointer.h"

#include <algorithm>
#include <utility>

#include "engine/checkpoint/shared_folder.h"
#include "engine/checkpoint/writer.h"
#include "offload/host/limits.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

/// Saves talk under a tag of their own, one for each engine, since they may run beside training.
constexpr int kFirstSaveLane = 1000;

/// Otherwise tensors would lack pieces, and a checkpoint that cannot load would replace a good one.
void require_same_shards(zero::CollectiveOrder& order, const SavePlan& plan) {
  const size_t odd = zero::first_different(
      order.all_gather("the tensors to save", checksum(std::as_bytes(std::span(plan.sharded)))));
  if (odd == 0) return;
  throw PeerError(c10::str("Engine::save_checkpoint: ranks 0 and ", odd,
                           " would save different tensors; on every rank, pass the same options, ",
                           "freeze and group alike, and keep each Ema alive"));
}

/// Whether every rank has room for a copy of its share, with as much again to spare.
bool copy_fits(zero::Ranks& ranks, const SavePlan& plan) {
  const int64_t spare = offload::available_host_bytes() - 2 * plan.bytes() * ranks.local_size();
  return std::ranges::min(ranks.order().all_gather("the room for a copy", spare)) > 0;
}

/// For what runs outside the engine's call, which would name itself.
void as_part_of_a_save(const std::function<void()>& work) {
  try {
    work();
  } catch (const PeerError& error) {
    throw PeerError(c10::str("Engine::save_checkpoint: ", error.what()));
  }
}

/// Nothing only if `folder` has no checkpoint.
std::optional<Reader> open_checkpoint(const std::filesystem::path& folder, const std::string& tag) {
  if (!tag.empty()) return Reader(find_tag(folder, tag));
  if (const auto path = find_checkpoint(folder)) return Reader(*path);
  if (std::error_code ignored; is_regular_file(folder, ignored)) {
    files::refuse_file(folder, "is a file",
                       "name the folder given to save_checkpoint, or give weights to load_weights");
  }
  return {};
}

/// Ranks that share no folder can still load from a copy each. Otherwise they learn now, and not
/// at their first save, that they have nowhere to save.
void check_sharing(zero::Ranks& ranks, const fs::path& folder, const std::string& tag,
                   const LogSink& log) {
  const std::optional<std::string> why = why_not_shared(ranks, folder);
  if (!why) return;
  std::string own;
  try {
    const std::optional<Reader> reader = open_checkpoint(folder, tag);
    if (reader) own = reader->manifest().at("checksum").dump();
  } catch (const FileError&) {
    // The ranks that have no whole copy need the same remedy.
  }
  const auto copies = ranks.order().all_gather("the copies of a checkpoint", own);
  if (own.empty() || zero::first_different(copies) != 0) throw FileError(*why);
  log(LogLevel::warning, "each rank loads from its own copy, but " + *why);
}

}  // namespace

Checkpointer::Checkpointer(zero::ShardedModel& sharded, Options options)
    : sharded_(sharded),
      options_(std::move(options)),
      lane_(sharded.ranks().transport(),
            kFirstSaveLane + static_cast<int>(options_.engine_number)) {}

Checkpointer::~Checkpointer() {
  try {
    wait();
  } catch (const std::exception& error) {
    options_.log(LogLevel::warning, error.what());
  }
}

Checkpointer::PlannedSave Checkpointer::plan_save(const fs::path& folder, const std::string& tag,
                                                  const SaveOptions& options) {
  wait();
  ++options_.lineage.saves[options_.lineage.writer];
  PlannedSave save{{.root = fs::absolute(folder.empty() ? "." : folder),
                    .tag = tag,
                    .chosen_by_user = !options.tag.empty(),
                    .latest = options.save_latest,
                    .keep_last = options.keep_last,
                    .run = options_.lineage},
                   std::make_shared<SavePlan>()};
  check_tag(tag);
  sharded_.order().barrier(
      c10::str(options.asynchronous ? "an asynchronous" : "a", " save as \"", tag, "\""));
  sharded_.context().finish();
  SavePlan& plan = *save.plan;
  plan.common["client_state"] = options.client_state.to_json();
  for (Checkpointable* part : parts_) part->save(plan, options);
  require_same_shards(sharded_.order(), plan);
  save.in_background = options.asynchronous && copy_fits(sharded_.ranks(), plan);
  if (save.in_background) {
    plan.detach();
  } else if (options.asynchronous) {
    options_.log(LogLevel::notice,
                 "a copy of the checkpoint does not fit in host memory, so training "
                 "waits while it is written");
  }
  return save;
}

std::string Checkpointer::write(PlannedSave save) {
  std::shared_ptr<Writer> writer;
  as_part_of_a_save([&] {
    writer = std::make_shared<Writer>(save.destination, sharded_.ranks().transport(), lane_.get());
  });
  const Claim claim = writer->claim();
  // The copy and the folder's lock go as soon as it has run.
  auto work = [this, plan = std::move(save.plan), writer = std::move(writer)]() mutable {
    as_part_of_a_save([&] {
      std::exchange(writer, nullptr)->write(*std::exchange(plan, nullptr), options_.on_latest);
    });
  };
  if (save.in_background) {
    saving_ = std::async(std::launch::async, std::move(work));
  } else {
    work();
  }
  for (const std::string& warning : claim.warnings) options_.log(LogLevel::warning, warning);
  return claim.tag;
}

void Checkpointer::wait() {
  if (saving_.valid()) saving_.get();
}

bool Checkpointer::has_ended_save() const {
  return saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

std::optional<LoadReport> Checkpointer::load(
    const fs::path& folder, const LoadOptions& options,
    const std::function<void(const LoadPlan&)>& carry_out) {
  wait();
  check_sharing(sharded_.ranks(), folder, options.tag, options_.log);
  const std::optional<Reader> reader = open_checkpoint(folder, options.tag);
  sharded_.order().barrier(reader ? c10::str("the checkpoint ", reader->manifest().at("checksum"),
                                             " with the options ", options.load_module_only,
                                             options.load_optimizer_states,
                                             options.load_lr_scheduler_states)
                                  : "a folder without checkpoints");
  if (!reader) {
    options_.log(LogLevel::warning, folder.string() + " has no checkpoint to load");
    return {};
  }
  const fs::path& path = reader->folder();
  LoadPlan plan(path, options_.log);
  if (options.tag.empty() && path != folder && is_missing(folder / kLatest)) {
    plan.log_later(
        LogLevel::notice,
        c10::str(folder.string(), " has no file latest, so its newest checkpoint is loaded: ",
                 path.filename().string()));
  }
  // Whatever planning cannot read or rehearse is the manifest's fault.
  try {
    reader->guarded([&] {
      plan.report.client_state = reader->client_state();
      for (Checkpointable* part : parts_) part->plan_load(plan, *reader, options);
    });
  } catch (const c10::Error& error) {
    plan.refuse_manifest("has state that LibTorch cannot take: " +
                         files::excerpt(error.what_without_backtrace()));
  }
  carry_out(plan);
  // Rank 0 alone changes the folder and the monitors' files.
  if (!options.load_module_only && sharded_.ranks().rank() == 0) {
    options_.lineage.resume(inheritance_of(reader->parsed(), path));
    options_.on_resume(reader->parsed().lineage(), is_branch_point(reader->parsed(), path));
  }
  return std::move(plan.report);
}

}  // namespace tessera::checkpoints
