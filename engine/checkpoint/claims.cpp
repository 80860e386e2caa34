#include "engine/checkpoint/claims.h"

#include <algorithm>

#include "engine/files/deepspeed_checkpoint.h"

namespace tessera::checkpoints {
namespace {

Json steps_of(const Manifest& manifest) {
  const Json::json_pointer place("/counters/global_steps");
  return manifest.json().contains(place) ? manifest.json().at(place) : Json();
}

/// Manifests that record no lineage are taken for one run's if they could be.
bool could_follow(const Manifest& later, const Manifest& earlier) {
  const auto fits_later = [&](const auto& tensor) {
    const auto found = later.tensors().find(tensor.first);
    return !tensor.first.starts_with(kWeights) ||
           (found != later.tensors().end() &&
            found->second.shape.sizes == tensor.second.shape.sizes);
  };
  return !later.records_lineage() && !earlier.records_lineage() &&
         steps_of(later) >= steps_of(earlier) && std::ranges::all_of(earlier.tensors(), fits_later);
}

/// Whether a kill or a failure came between its manifest and `latest`.
bool never_became_latest(const fs::path& folder) {
  return is_unfinished(folder) && folder.filename() != latest_tag(folder.parent_path());
}

/// Whether the run that saved `loaded` went on to `later`.
bool is_continued_by(const Manifest& loaded, const Manifest& later) {
  if (later.sequence() <= loaded.sequence()) return false;
  return later.records_lineage() ? later.lineage().covers(loaded.lineage())
                                 : could_follow(later, loaded);
}

void adopt_later_saves(Lineage& lineage, const Manifest& loaded, const fs::path& root) {
  Lineage grown = lineage;
  for (const auto& [sequence, folder] : written_in(root)) {
    if (sequence <= loaded.sequence()) break;
    const std::optional<Manifest> later = manifest_in(folder);
    if (!later || !is_continued_by(loaded, *later)) continue;
    const bool is_latest = later->saved_as_latest() && !never_became_latest(folder);
    if (is_latest && steps_of(*later) > steps_of(loaded)) return;
    // Another engine that resumed from it may have been a run of its own.
    const bool by_another =
        later->records_lineage() && later->lineage().writer != loaded.lineage().writer;
    if (!by_another || never_became_latest(folder)) grown.adopt(later->lineage());
  }
  lineage = grown;
}

/// Goes back until the steps show that another run was there before.
void adopt_unrecorded_ancestors(Lineage& lineage, Manifest oldest, const fs::path& root) {
  for (const auto& [sequence, folder] : written_in(root)) {
    std::optional<Manifest> earlier = manifest_in(folder);
    if (!earlier || earlier->sequence() >= oldest.sequence()) continue;
    if (!could_follow(oldest, *earlier)) return;
    lineage.adopt(earlier->lineage());
    oldest = std::move(*earlier);
  }
}

/// Words for what `folder` holds of another's, or null.
const char* other_work_in(const fs::path& folder, const Lineage& run) {
  if (is_missing(folder / kManifest)) {
    if (files::is_deepspeed_tag(folder)) return "a DeepSpeed checkpoint";
    const bool has_shards = last_sequence_in(folder) > 0 && !is_unfinished(folder);
    return has_shards ? "a part of a checkpoint" : nullptr;
  }
  const std::optional<Manifest> manifest = manifest_in(folder);
  if (!manifest) return "a checkpoint that cannot be read";
  if (run.covers(manifest->lineage())) return nullptr;
  return "a checkpoint that this run neither wrote nor resumed from";
}

/// Whether it is a side save of an engine that resumed from this run's past. That may have been an
/// earlier attempt of this run, whose tag must be free again, or a sibling, whose work must stay.
bool is_side_save_of_kin(const fs::path& folder, const Lineage& run) {
  const std::optional<Manifest> manifest = manifest_in(folder);
  if (!manifest || manifest->saved_as_latest()) return false;
  if (folder.filename() == latest_tag(folder.parent_path())) return false;
  return std::ranges::any_of(manifest->lineage().saves,
                             [&](const auto& each) { return run.saves.contains(each.first); });
}

fs::path first_shard_in(const fs::path& folder) {
  const int64_t sequence = last_sequence_in(folder);
  return sequence > 0 ? folder / shard_name(0, sequence) : fs::path();
}

}  // namespace

Lineage inheritance_of(const Manifest& loaded, const fs::path& folder) {
  std::error_code ignored;
  const fs::path root = fs::canonical(folder, ignored).parent_path();
  Lineage lineage = loaded.lineage();
  if (loaded.saved_as_latest()) adopt_later_saves(lineage, loaded, root);
  if (!loaded.records_lineage()) adopt_unrecorded_ancestors(lineage, loaded, root);
  return lineage;
}

bool is_branch_point(const Manifest& loaded, const fs::path& folder) {
  std::error_code ignored;
  const fs::path root = fs::canonical(folder, ignored).parent_path();
  const std::string tag = latest_tag(root);
  const std::optional<Manifest> latest = tag.empty() ? std::nullopt : manifest_in(root / tag);
  return latest && is_continued_by(loaded, *latest) && steps_of(*latest) > steps_of(loaded);
}

Claim claim_tag(const Destination& to) {
  Claim claim{to.tag};
  const fs::path wanted = to.root / to.tag;
  const char* holder = other_work_in(wanted, to.run);
  if (holder != nullptr && to.chosen_by_user && is_side_save_of_kin(wanted, to.run)) {
    fs::path aside;
    for (int number = 2; aside.empty() || fs::exists(aside); ++number) {
      aside = to.root / (to.tag + "." + std::to_string(number));
    }
    fs::rename(wanted, aside);
    claim.warnings.push_back(wanted.string() + " held " + holder + ", which is now " +
                             aside.filename().string());
  } else if (holder != nullptr) {
    if (to.chosen_by_user) {
      files::refuse_file(wanted, std::string("holds ") + holder,
                         "save under another tag or to another folder, or move that one away");
    }
    for (int number = 2; other_work_in(to.root / claim.tag, to.run) != nullptr; ++number) {
      claim.tag = to.tag + "." + std::to_string(number);
    }
    claim.warnings.push_back(wanted.string() + " holds " + holder +
                             ", which stays; this one is saved as " + claim.tag);
  }
  claim.predecessor = first_shard_in(to.root / claim.tag);
  const std::string latest = latest_tag(to.root);
  if (latest.empty()) return claim;
  const char* other = other_work_in(to.root / latest, to.run);
  if (other == nullptr && claim.predecessor.empty()) {
    claim.predecessor = first_shard_in(to.root / latest);
  }
  if (other != nullptr && to.latest) {
    claim.warnings.push_back(
        (to.root / kLatest).string() + " named " + files::excerpt(latest) + ", " + other +
        ". That stays and loads by its tag, but this run's is now the latest; give each run a " +
        "folder of its own, or call load_checkpoint to go on with the one that is there");
  }
  return claim;
}

}  // namespace tessera::checkpoints
