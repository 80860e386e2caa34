#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "engine/checkpoint/manifest.h"
#include "engine/files/file.h"

// What a folder of checkpoints holds. Nothing here changes it.
namespace tessera::checkpoints {

namespace fs = std::filesystem;

inline constexpr const char* kLatest = "latest";
/// The empty file that marks a tag's folder. See Note [Publishing].
inline constexpr const char* kUnfinished = "tessera-unfinished";

/// Throws `UsageError` unless `tag` is a plain name for a folder.
void check_tag(const std::string& tag);

/// Nothing if `root` has no file `latest`. Throws `FileError` if that holds no tag.
std::optional<std::string> read_latest(const fs::path& root);
/// The same, but empty in either case.
std::string latest_tag(const fs::path& root);

/// `path` if it is a tag's folder, or the latest checkpoint in it: the one that `latest` names, or
/// without that file the one that it would name. Nothing if `path` has no checkpoint at all, and a
/// `FileError` if it has only others.
std::optional<fs::path> find_checkpoint(const fs::path& path);

/// The folder of `tag`, whether or not that holds a checkpoint.
fs::path find_tag(const fs::path& root, const std::string& tag);

/// The sequence number of a shard, finished or not.
std::optional<int64_t> sequence_of(const fs::path& file);
/// The highest among the shards in a tag's folder, or 0.
int64_t last_sequence_in(const fs::path& folder);
/// The folders in `root` that have shards, by that number, the highest first.
std::multimap<int64_t, fs::path, std::greater<>> written_in(const fs::path& root);

/// Nothing if the folder has none, or none that can be trusted.
std::optional<Manifest> manifest_in(const fs::path& folder);

/// False too if that cannot be found out.
bool is_missing(const fs::path& path);
bool is_unfinished(const fs::path& folder);

/// Whether it is a `latest`, or a file that a checkpoint beside it uses.
bool is_own_file(const fs::path& file);

}  // namespace tessera::checkpoints
