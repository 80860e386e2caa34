#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/files/lock.h"

// Note [Whose points]
// Runs may share a monitor's folder, and a point does not say who wrote it. A hidden file there
// does, by the writers' names from Note [Whose checkpoint]. After a resume, the points past the
// checkpoint are *superseded* if they are this writer's, its saver's, or those of an earlier
// attempt: one that resumed from it too and never saved. Points of unknown origin stay.
namespace tessera::monitor {

/// A checkpoint that a run goes on from.
struct Origin {
  int64_t samples = 0;
  std::string saver;
  int64_t number = 0;     ///< Among that one's saves.
  bool branches = false;  ///< That one has gone on to a later `latest`, so its points stay.
};

/// Rows of one writer, from `offset` up to the file's next stretch.
struct Stretch {
  uintmax_t offset = 0;
  std::string writer = "-";
  uint32_t first_row = 0;  ///< Its checksum, which shows whether the file has been edited.
};

/// That hidden file. Lines are only ever added, and each method throws `FileError`.
class Journal {
 public:
  struct Contents {
    std::set<std::string> superseded;                       ///< Writers.
    std::map<std::string, std::vector<Stretch>> stretches;  ///< By file name, in their order.
  };

  Journal(const std::filesystem::path& folder, std::string writer);

  const std::string& writer() const { return writer_; }

  /// Keeps other writers out of the folder's files. The rest is to be called under it.
  std::unique_ptr<files::Lock> lock() const;

  void note_resume(const Origin& origin) const;
  void note_save() const;
  /// They take the place of the file's stretches from their offsets on.
  void note(const std::string& file, const std::vector<Stretch>& stretches) const;

  Contents read(const Origin& origin) const;

 private:
  std::filesystem::path path_;
  std::string writer_;
};

}  // namespace tessera::monitor
