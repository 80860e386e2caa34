#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/checkpoint/format.h"
#include "engine/files/file.h"

// Note [Publishing]
// A checkpoint is whatever its manifest names. Each save writes files under a new sequence number,
// syncs them, and renames the manifest into place, so an older checkpoint of the same tag is whole
// until that moment. Only then are `latest` replaced and older files removed. Files are removed
// only from a folder that a save has marked as unfinished, never from one that the user has made.
namespace tessera::checkpoints {

namespace fs = std::filesystem;

/// Throws `UsageError` unless `tag` is a plain name for a folder.
void check_tag(const std::string& tag);

/// Nothing if `root` has no file `latest`. Throws `FileError` if that holds no tag.
std::optional<std::string> read_latest(const fs::path& root);

/// `path` if it is a tag's folder, the latest tag's folder if it is above those, or nothing.
/// Throws `FileError` if `latest` names no checkpoint.
std::optional<fs::path> find_checkpoint(const fs::path& path);

/// The folder in `root` with the shard of the highest sequence, whole or not, if there is one.
std::optional<fs::path> last_written(const fs::path& root);

/// Whether it is a `latest`, or a file that a checkpoint beside it uses.
bool is_own_file(const fs::path& file);

/// While it lives, other saves to `root` wait.
class RootLock {
 public:
  /// Creates `root`. Throws `FileError` if another holds the lock for longer than `patience`.
  RootLock(const fs::path& root, std::chrono::milliseconds patience);
  RootLock(const RootLock&) = delete;
  RootLock& operator=(const RootLock&) = delete;
  ~RootLock();

 private:
  files::Descriptor folder_;
};

/// Creates the tag's folder, clears what killed saves have left, and returns a sequence number
/// above all in `root`.
int64_t open_tag(const fs::path& root, const std::string& tag);

/// Removes what unfinished saves have left and, unless `keep` is 0, all but that many of the
/// checkpoints that were saved as the latest. It never touches a file of another name.
void tidy(const fs::path& root, int keep);

}  // namespace tessera::checkpoints
