#include "engine/checkpoint/shared_folder.h"

#include <c10/util/ScopeExit.h>

#include <fstream>

#include "engine/checkpoint/folder.h"
#include "tessera/error.h"
#include "zero/comm/message.h"

namespace tessera::checkpoints {
namespace {

constexpr const char* kShareAFolder =
    "give every rank the same folder, on a file system that all machines share";

bool says_node_local(const Config& config) try {
  return config.get("checkpoint.use_node_local_storage", false);
} catch (const ConfigError&) {
  return false;  // It is no flag, and has had its warning.
}

}  // namespace

std::optional<std::string> why_not_shared(zero::Ranks& ranks, const fs::path& folder) {
  if (ranks.size() == 1) return {};
  std::error_code ignored;
  fs::path place = fs::weakly_canonical(fs::absolute(folder.empty() ? "." : folder), ignored);
  if (!place.has_filename()) place = place.parent_path();

  // Rank 0 leaves a file in the nearest folder that exists, and names those that are still to come.
  std::vector<std::string> to_come;
  std::string name;
  fs::path probe;
  const auto clear = c10::make_scope_exit([&] { fs::remove(probe, ignored); });
  if (ranks.rank() == 0) {
    fs::path existing = place;
    for (; existing.has_filename() && is_missing(existing); existing = existing.parent_path()) {
      to_come.push_back(existing.filename());
    }
    probe = existing / (".tessera-" + random_name());
    if (!place.empty() && std::ofstream(probe)) name = probe.filename();
  }
  zero::unpack(ranks.sequencer().meet("the folder to share", zero::pack(name, to_come))[0], name,
               to_come);
  if (name.empty()) return {};

  const std::string own = place;
  bool same = true;
  for (const std::string& part : to_come) {
    same = same && place.filename() == part;
    place = place.parent_path();
  }
  same = same && fs::exists(place / name, ignored);
  const zero::Ballots answers = ranks.sequencer().meet("the shared folder", zero::pack(same, own));
  std::string first;
  zero::unpack(answers[0], same, first);
  for (size_t rank = 1; rank < answers.size(); ++rank) {
    std::string theirs;
    zero::unpack(answers[rank], same, theirs);
    if (same) continue;
    return c10::str("rank ", rank, " does not share the folder '", first, "' with rank 0",
                    theirs == first ? "" : ", and has '" + theirs + "'",
                    ", so a save there would fail; ", kShareAFolder);
  }
  return {};
}

void require_shared(zero::Ranks& ranks, const fs::path& folder) {
  std::optional<std::string> why;
  ranks.sequencer().call({.name = "the check that the ranks share a folder"},
                         [&](const zero::Ballots&) { why = why_not_shared(ranks, folder); });
  if (why) throw UsageError(*why);
}

void refuse_node_local_storage(const Config& config, const zero::Ranks& ranks) {
  if (ranks.local_size() == ranks.size() || !says_node_local(config)) return;
  throw ConfigError(c10::str(
      "checkpoint.use_node_local_storage is not supported on several machines, since rank 0 must ",
      "see every rank's file; remove it, and ", kShareAFolder));
}

}  // namespace tessera::checkpoints
