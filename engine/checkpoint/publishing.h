#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "engine/checkpoint/folder.h"
#include "engine/files/lock.h"

// Note [Publishing]
// A checkpoint is whatever its manifest names. Each save writes files under a new sequence number,
// syncs them, and renames the manifest into place, so an older checkpoint of the same tag is whole
// until that moment. Only then are `latest` replaced and older files removed. Files are removed
// only from a folder that a save has marked as unfinished, never from one that the user has made.
// A checkpoint that was to become the latest keeps its mark until `latest` is replaced.
namespace tessera::checkpoints {

/// While it lives, other saves to `root` wait.
class RootLock {
 public:
  /// Creates `root`. Throws `FileError` if another holds the lock for longer than `patience`.
  RootLock(const fs::path& root, std::chrono::milliseconds patience);

 private:
  files::Lock lock_;
};

/// Creates the tag's folder, clears what killed saves have left, and returns a sequence number
/// above all in `root`.
int64_t open_tag(const fs::path& root, const std::string& tag);

void publish_latest(const fs::path& root, const std::string& tag);

/// Removes what unfinished saves have left. It never touches a file of another name.
void tidy(const fs::path& root);

/// Removes all but `keep` of the checkpoints that `run` saved as the latest, unless that is 0.
void prune(const fs::path& root, const Lineage& run, int keep);

}  // namespace tessera::checkpoints
