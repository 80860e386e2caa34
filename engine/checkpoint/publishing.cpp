#include "engine/checkpoint/publishing.h"

#include <fcntl.h>

namespace tessera::checkpoints {
namespace {

files::Descriptor open_root(const fs::path& root) {
  files::create_folder(root);
  return files::Descriptor(open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

/// In a folder that is marked unfinished, removes what its manifest does not name, and the mark.
void finish(const fs::path& folder, bool replaced_latest) {
  std::error_code ignored;  // What stays is tried again after the next save.
  if (!is_unfinished(folder) || fs::is_symlink(folder, ignored)) return;
  const std::optional<Manifest> manifest = manifest_in(folder);
  if (!manifest && !is_missing(folder / kManifest)) return;
  const int64_t kept = manifest ? manifest->sequence() : 0;
  for (const fs::path& file : files::entries_of(folder)) {
    const std::optional<int64_t> sequence = sequence_of(file);
    if ((sequence && sequence != kept) || file.filename() == std::string(kManifest) + ".partial") {
      fs::remove(file, ignored);
    }
  }
  if (!replaced_latest && manifest && manifest->saved_as_latest() &&
      folder.filename() != latest_tag(folder.parent_path())) {
    return;
  }
  fs::remove(folder / kUnfinished, ignored);
  if (kept == 0) fs::remove(folder, ignored);  // Only if it is empty.
}

void mark_unfinished(const fs::path& folder) {
  const files::Descriptor mark(
      open((folder / kUnfinished).c_str(), O_CREAT | O_WRONLY | O_CLOEXEC | O_NOFOLLOW, 0666));
}

}  // namespace

RootLock::RootLock(const fs::path& root, std::chrono::milliseconds patience)
    : lock_(open_root(root), patience) {
  if (!lock_.timed_out()) return;
  files::refuse_file(root, "stays locked by another process, as by a job that is saving there",
                     "end that one, or save to another folder");
}

int64_t open_tag(const fs::path& root, const std::string& tag) {
  const auto written = written_in(root);
  const int64_t last = written.empty() ? 0 : written.begin()->first;
  if (last == INT64_MAX) {
    files::refuse_file(root, "has a file of the last possible sequence", "save to another folder");
  }
  tidy(root);
  files::create_folder(root / tag);
  require_inside(root, root / tag);
  mark_unfinished(root / tag);
  return last + 1;
}

void publish_latest(const fs::path& root, const std::string& tag) {
  files::publish_text(root / kLatest, tag);
  for (const fs::path& folder : files::entries_of(root)) finish(folder, /*replaced_latest=*/true);
}

void tidy(const fs::path& root) {
  for (const fs::path& folder : files::entries_of(root)) finish(folder, /*replaced_latest=*/false);
}

void prune(const fs::path& root, const Lineage& run, int keep) {
  if (keep <= 0) return;
  std::error_code ignored;
  std::multimap<int64_t, fs::path, std::greater<>> newest_first;
  for (const fs::path& folder : files::entries_of(root)) {
    if (!fs::is_directory(fs::symlink_status(folder, ignored))) continue;
    const std::optional<Manifest> manifest = manifest_in(folder);
    if (manifest && manifest->saved_as_latest() && run.covers(manifest->lineage())) {
      newest_first.emplace(manifest->sequence(), folder);
    }
  }
  for (const auto& [sequence, folder] : newest_first) {
    if (keep-- > 0 || folder.filename() == read_latest(root)) continue;
    mark_unfinished(folder);
    fs::remove(folder / kManifest, ignored);
    finish(folder, /*replaced_latest=*/false);
  }
}

}  // namespace tessera::checkpoints
