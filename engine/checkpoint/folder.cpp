#include "engine/checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "engine/files/deepspeed_checkpoint.h"
#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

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

/// What `latest` would name in a `root` that has lost it, or was killed before it got one.
std::optional<fs::path> newest_in(const fs::path& root) {
  std::optional<fs::path> newest;
  std::optional<fs::path> other;
  int64_t highest = 0;
  for (const auto& [sequence, folder] : written_in(root)) {
    if (sequence <= highest) break;
    const bool published = !is_missing(folder / kManifest);
    if (!other && (published || !is_unfinished(folder))) other = folder;
    if (!published) continue;
    require_inside(root, folder);
    const Manifest manifest(folder);
    if (!manifest.saved_as_latest() || manifest.sequence() <= highest) continue;
    highest = manifest.sequence();
    newest = folder;
  }
  if (newest) return newest;
  if (other) {
    files::refuse_file(
        root,
        "has no file latest and nothing that was saved as the latest, yet it holds " +
            files::excerpt(other->filename().string()),
        "give that as the tag or write it into latest, or use another folder to "
        "start afresh");
  }
  files::refuse_deepspeed(root);
  return {};
}

}  // namespace

void check_tag(const std::string& tag) {
  if (is_plain(tag)) return;
  throw UsageError("the tag " + files::excerpt(tag) +
                   " is no plain name for a folder; choose one " +
                   "of up to 200 bytes without slashes, other than \"latest\"");
}

std::optional<std::string> read_latest(const fs::path& root) {
  if (is_missing(root / kLatest)) return {};
  require_inside(root, root / kLatest);
  const files::InputFile file(root / kLatest);
  // A tag is a folder's name, which need not be UTF-8.
  std::string tag = files::clean_text(file.read_text(0, std::min(file.size(), kLongestLatest)));
  // A shell completes a folder's name with a slash.
  tag.erase(tag.find_last_not_of(" \t\n/") + 1);
  tag.erase(0, tag.find_first_not_of(" \t\n"));
  if (is_plain(tag) && file.size() <= kLongestLatest) return tag;
  files::refuse_file(file.path(), "holds " + files::excerpt(tag) + ", which is no tag", kWriteTag);
}

std::string latest_tag(const fs::path& root) try {
  return read_latest(root).value_or("");
} catch (const FileError&) {
  return "";
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  if (path.empty()) return find_checkpoint(".");
  std::error_code ignored;
  const std::optional<std::string> tag =
      fs::is_directory(path, ignored) ? read_latest(path) : std::nullopt;
  if (!tag) {
    if (fs::exists(path / kManifest, ignored) || last_sequence_in(path) > 0) return path;
    return newest_in(path);
  }
  fs::path folder = find_tag(path, *tag);
  if (is_missing(folder)) {
    files::refuse_file(path / kLatest,
                       "names " + files::excerpt(*tag) + ", and there is no '" +
                           (folder / kManifest).string() + "'",
                       kWriteTag);
  }
  return folder;
}

fs::path find_tag(const fs::path& root, const std::string& tag) {
  check_tag(tag);
  require_inside(root, root / tag);
  if (is_missing(root / tag) && written_in(root).empty()) files::refuse_deepspeed(root);
  return root / tag;
}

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

int64_t last_sequence_in(const fs::path& folder) {
  int64_t last = 0;
  for (const fs::path& file : files::entries_of(folder)) {
    last = std::max(last, sequence_of(file).value_or(0));
  }
  return last;
}

std::multimap<int64_t, fs::path, std::greater<>> written_in(const fs::path& root) {
  std::multimap<int64_t, fs::path, std::greater<>> folders;
  for (const fs::path& folder : files::entries_of(root)) {
    if (const int64_t last = last_sequence_in(folder); last > 0) folders.emplace(last, folder);
  }
  return folders;
}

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

bool is_unfinished(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / kUnfinished, ignored);
}

bool is_own_file(const fs::path& file) {
  const fs::path folder = fs::absolute(file).parent_path();
  if (file.filename() == kLatest) return !written_in(folder).empty();
  return (file.filename() == kManifest || sequence_of(file)) && !is_missing(file) &&
         manifest_in(folder);
}

}  // namespace tessera::checkpoints
