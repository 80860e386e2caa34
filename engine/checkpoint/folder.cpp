#include "engine/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "engine/checkpoint/format.h"
#include "engine/files/json_file.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

constexpr const char* kUnfinished = "tessera-unfinished";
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

std::vector<fs::path> children(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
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

/// A folder's manifest: null if it has none, and nothing if it cannot be trusted.
std::optional<Json> manifest_in(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder / kManifest, error) && !error) return Json();
  try {
    const files::InputFile file(folder / kManifest);
    if (!is_sealed(file.read_text(0, std::min(file.size(), files::kMaxJsonBytes)))) return {};
    return files::read_json_object(file, 0, file.size());
  } catch (const FileError&) {
    return {};
  }
}

/// In a folder that is marked unfinished, removes what its manifest does not name, and the mark.
void finish(const fs::path& folder) {
  std::error_code ignored;  // What stays is tried again after the next save.
  if (!fs::exists(folder / kUnfinished, ignored) || fs::is_symlink(folder, ignored)) return;
  const std::optional<Json> manifest = manifest_in(folder);
  if (!manifest) return;
  const int64_t kept = manifest->is_null() ? 0 : manifest->value("sequence", int64_t{0});
  for (const fs::path& file : children(folder)) {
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
  std::error_code error;
  if (!fs::exists(root / "latest", error) && !error) return {};
  require_inside(root, root / "latest");
  const files::InputFile file(root / "latest");
  std::string tag = file.read_text(0, std::min(file.size(), kLongestLatest));
  if (tag.starts_with("\xef\xbb\xbf")) tag.erase(0, 3);
  tag.erase(tag.find_last_not_of(" \t\r\n") + 1);
  tag.erase(0, tag.find_first_not_of(" \t\r\n"));
  if (is_plain(tag)) return tag;
  files::refuse_file(file.path(), "holds " + files::excerpt(tag) + ", which is no tag",
                     "write the name of one of the folders beside it there, in UTF-8");
}

void require_inside(const fs::path& folder, const fs::path& path) {
  std::error_code error;
  const fs::path outer = fs::canonical(folder, error);
  const fs::path inner = fs::canonical(path, error);
  // Whoever opens a path that does not exist says so.
  if (error ||
      std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end()) {
    return;
  }
  files::refuse_file(path, "is a link out of its checkpoint's folder", "put the file itself there");
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  std::error_code ignored;
  const std::optional<std::string> tag =
      fs::is_directory(path, ignored) ? read_latest(path) : std::nullopt;
  if (!tag) return fs::exists(path / kManifest, ignored) ? std::optional(path) : std::nullopt;
  require_inside(path, path / *tag);
  return path / *tag;
}

std::string shard_name(int rank, int64_t sequence) {
  return "rank" + std::to_string(rank) + ".save" + std::to_string(sequence) + ".safetensors";
}

bool is_own_file(const fs::path& file) { return file.filename() == kManifest || sequence_of(file); }

files::Descriptor lock_root(const fs::path& root) {
  files::create_folder(root);
  files::Descriptor folder(open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have no locks, and saving there must still work.
  TEMP_FAILURE_RETRY(flock(folder.get(), LOCK_EX));
  return folder;
}

int64_t open_tag(const fs::path& root, const std::string& tag) {
  int64_t last = 0;
  for (const fs::path& folder : children(root)) {
    for (const fs::path& file : children(folder))
      last = std::max(last, sequence_of(file).value_or(0));
  }
  tidy(root, 0);
  files::create_folder(root / tag);
  require_inside(root, root / tag);
  mark_unfinished(root / tag);
  return last + 1;
}

void publish_text(const fs::path& path, const std::string& text) {
  files::OutputFile file(path);
  file.append(std::as_bytes(std::span(text)));
  file.publish();
}

void tidy(const fs::path& root, int keep) {
  for (const fs::path& folder : children(root)) finish(folder);
  if (keep <= 0) return;
  std::multimap<int64_t, fs::path, std::greater<>> newest_first;
  for (const fs::path& folder : children(root)) {
    std::error_code ignored;
    if (!fs::is_directory(fs::symlink_status(folder, ignored))) continue;
    const Json manifest = manifest_in(folder).value_or(Json());
    // A folder that was copied or renamed is the user's.
    if (manifest.contains("latest_as") && manifest["latest_as"] == folder.filename().string()) {
      newest_first.emplace(manifest.value("sequence", int64_t{0}), folder);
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
