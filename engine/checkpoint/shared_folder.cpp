#include "engine/checkpoint/shared_folder.h"

#include <c10/util/ScopeExit.h>

#include <fstream>

#include "engine/checkpoint/folder.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

constexpr const char* kShareAFolder =
    "give every rank the same folder, on a file system that all machines share";

/// The file that rank 0 leaves in the nearest folder that exists, and the folders still to come.
struct Probe {
  static auto fields(auto& self) { return std::tie(self.name, self.to_come); }

  std::string name;
  std::vector<std::string> to_come;
};

struct Sighting {
  static auto fields(auto& self) { return std::tie(self.seen, self.folder); }

  bool seen = true;
  std::string folder = {};
};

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

  Probe probe;
  fs::path file;
  const auto clear = c10::make_scope_exit([&] { fs::remove(file, ignored); });
  if (ranks.rank() == 0) {
    fs::path existing = place;
    for (; existing.has_filename() && is_missing(existing); existing = existing.parent_path()) {
      probe.to_come.push_back(existing.filename());
    }
    file = existing / (".tessera-" + random_name());
    if (!place.empty() && std::ofstream(file)) probe.name = file.filename();
  }
  probe = ranks.order().all_gather("the folder to share", probe)[0];
  if (probe.name.empty()) return {};

  Sighting own{.folder = place};
  for (const std::string& part : probe.to_come) {
    own.seen = own.seen && place.filename() == part;
    place = place.parent_path();
  }
  own.seen = own.seen && fs::exists(place / probe.name, ignored);
  const std::vector<Sighting> all = ranks.order().all_gather("the shared folder", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank].seen) continue;
    const std::string& theirs = all[rank].folder;
    return c10::str("rank ", rank, " does not share the folder '", all[0].folder, "' with rank 0",
                    theirs == all[0].folder ? "" : ", and has '" + theirs + "'",
                    ", so a save there would fail; ", kShareAFolder);
  }
  return {};
}

void require_shared(zero::Ranks& ranks, const fs::path& folder) {
  std::optional<std::string> why;
  ranks.order().call({.name = "the check that the ranks share a folder"},
                     [&] { why = why_not_shared(ranks, folder); });
  if (why) throw UsageError(*why);
}

void refuse_node_local_storage(const Config& config, const zero::Ranks& ranks) {
  if (ranks.local_size() == ranks.size() || !says_node_local(config)) return;
  throw ConfigError(c10::str(
      "checkpoint.use_node_local_storage is not supported on several machines, since rank 0 must ",
      "see every rank's file; remove it, and ", kShareAFolder));
}

}  // namespace tessera::checkpoints
