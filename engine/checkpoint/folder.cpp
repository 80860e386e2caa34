#include "engine/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

#include "engine/checkpoint/manifest.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

constexpr const char* kUnfinished = "tessera-unfinished";
constexpr const char* kWriteTag = "write the name of one of the folders beside it there, in UTF-8";
constexpr size_t kLongestTag = 200;
constexpr int64_t kLongestLatest = 4096;

bool is_plain(const std::string& tag) {
  const auto odd = [](char c) {
    return c == '/' || c == '\\' || static_cast<unsigned char>(c) < ' ';
  };
  return !tag.empty() && tag.size() <= kLongestTag && tag != "." && tag != ".." &&
         tag != "latest" && tag != "latest.partial" && tag.front() != ' ' && tag.back() != ' ' &&
         std::ranges::none_of(tag, odd);
}

/// The sequence number of a shard, finished or not.
std::optional<int64_t> sequence_of(const fs::path& file) {
  std::string name = file.filename().string();
  if (name.ends_with(".partial")) name.resize(name.rfind('.'));
  const size_t dot = name.find(".save");
  if (!name.starts_with("rank") || dot == std::string::npos) return {};
  int rank = 0;
  int64_t sequence = 0;
  std::from_chars(&name[std::strlen("rank")], &name[dot], rank);
  std::from_chars(&name[dot + std::strlen(".save")], name.data() + name.size(), sequence);
  if (name != shard_name(rank, sequence)) return {};
  return sequence;
}

/// With the folder that has it, or 0.
std::pair<int64_t, fs::path> highest_sequence(const fs::path& root) {
  std::pair<int64_t, fs::path> last;
  for (const fs::path& folder : files::entries_of(root)) {
    for (const fs::path& file : files::entries_of(folder)) {
      const int64_t sequence = sequence_of(file).value_or(0);
      if (sequence > last.first) last = {sequence, folder};
    }
  }
  return last;
}

/// Nothing if the folder has none, or none that can be trusted.
std::optional<Manifest> manifest_in(const fs::path& folder) {
  try {
    return Manifest(folder);
  } catch (const FileError&) {
    return {};
  }
}

bool is_missing(const fs::path& path) {
  std::error_code error;
  return !fs::exists(path, error) && !error;
}

/// In a folder that is marked unfinished, removes what its manifest does not name, and the mark.
void finish(const fs::path& folder) {
  std::error_code ignored;  // What stays is tried again after the next save.
  if (!fs::exists(folder / kUnfinished, ignored) || fs::is_symlink(folder, ignored)) return;
  const std::optional<Manifest> manifest = manifest_in(folder);
  if (!manifest && !is_missing(folder / kManifest)) return;
  const int64_t kept = manifest ? manifest->sequence() : 0;
  for (const fs::path& file : files::entries_of(folder)) {
    const std::optional<int64_t> sequence = sequence_of(file);
    if ((sequence && sequence != kept) || file.filename() == std::string(kManifest) + ".partial") {
      fs::remove(file, ignored);
    }
  }
  fs::remove(folder / kUnfinished, ignored);
  if (kept == 0) fs::remove(folder, ignored);  // Only if it is empty.
}

void mark_unfinished(const fs::path& folder) {
  const files::Descriptor mark(
      open((folder / kUnfinished).c_str(), O_CREAT | O_WRONLY | O_CLOEXEC | O_NOFOLLOW, 0666));
}

}  // namespace

void check_tag(const std::string& tag) {
  if (is_plain(tag)) return;
  throw UsageError("the tag " + files::excerpt(tag) +
                   " is no plain name for a folder; choose one " +
                   "of up to 200 bytes without slashes, other than \"latest\"");
}

std::optional<std::string> read_latest(const fs::path& root) {
  if (is_missing(root / "latest")) return {};
  require_inside(root, root / "latest");
  const files::InputFile file(root / "latest");
  std::string tag =
      file.size() <= kLongestLatest ? file.read_clean_text() : file.read_text(0, kLongestLatest);
  // A shell completes a folder's name with a slash.
  tag.erase(tag.find_last_not_of(" \t\n/") + 1);
  tag.erase(0, tag.find_first_not_of(" \t\n"));
  if (is_plain(tag) && file.size() <= kLongestLatest) return tag;
  files::refuse_file(file.path(), "holds " + files::excerpt(tag) + ", which is no tag", kWriteTag);
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  std::error_code ignored;
  const std::optional<std::string> tag =
      fs::is_directory(path, ignored) ? read_latest(path) : std::nullopt;
  if (!tag) return fs::exists(path / kManifest, ignored) ? std::optional(path) : std::nullopt;
  require_inside(path, path / *tag);
  if (is_missing(path / *tag)) {
    files::refuse_file(path / "latest",
                       "names " + files::excerpt(*tag) + ", and there is no '" +
                           (path / *tag / kManifest).string() + "'",
                       kWriteTag);
  }
  return path / *tag;
}

std::optional<fs::path> last_written(const fs::path& root) {
  const auto [sequence, folder] = highest_sequence(root);
  return sequence > 0 ? std::optional(folder) : std::nullopt;
}

bool is_own_file(const fs::path& file) {
  if (file.filename() == "latest")
    return last_written(fs::absolute(file).parent_path()).has_value();
  return (file.filename() == kManifest || sequence_of(file)) && !is_missing(file) &&
         manifest_in(fs::absolute(file).parent_path());
}

RootLock::RootLock(const fs::path& root, std::chrono::milliseconds patience) {
  files::create_folder(root);
  folder_ = files::Descriptor(open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const auto deadline = std::chrono::steady_clock::now() + patience;
  // Some network file systems have no locks, and saving there must still work.
  while (flock(folder_.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    if (std::chrono::steady_clock::now() > deadline) {
      files::refuse_file(root, "stays locked by another process, as by a job that is saving there",
                         "end that one, or save to another folder");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

// Closing alone would leave the lock with a child that was forked meanwhile.
RootLock::~RootLock() { flock(folder_.get(), LOCK_UN); }

int64_t open_tag(const fs::path& root, const std::string& tag) {
  const int64_t last = highest_sequence(root).first;
  if (last == INT64_MAX) {
    files::refuse_file(root, "has a file of the last possible sequence", "save to another folder");
  }
  tidy(root, 0);
  files::create_folder(root / tag);
  require_inside(root, root / tag);
  mark_unfinished(root / tag);
  return last + 1;
}

void tidy(const fs::path& root, int keep) {
  for (const fs::path& folder : files::entries_of(root)) finish(folder);
  if (keep <= 0) return;
  std::multimap<int64_t, fs::path, std::greater<>> newest_first;
  for (const fs::path& folder : files::entries_of(root)) {
    std::error_code ignored;
    if (!fs::is_directory(fs::symlink_status(folder, ignored))) continue;
    const std::optional<Manifest> manifest = manifest_in(folder);
    // A folder that was copied or renamed is the user's.
    if (manifest && manifest->json().value("latest_as", Json()) == folder.filename().string()) {
      newest_first.emplace(manifest->sequence(), folder);
    }
  }
  for (const auto& [sequence, folder] : newest_first) {
    if (keep-- > 0 || folder.filename() == read_latest(root)) continue;
    std::error_code ignored;
    mark_unfinished(folder);
    fs::remove(folder / kManifest, ignored);
    finish(folder);
  }
}

}  // namespace tessera::checkpoints
