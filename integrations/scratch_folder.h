#pragma once

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>

#include "engine/files/file.h"

namespace tessera {

/// A new folder under TMPDIR, removed with what it holds.
class ScratchFolder {
 public:
  /// Throws `FileError`.
  explicit ScratchFolder(const std::string& prefix) {
    std::string name =
        std::filesystem::absolute(std::filesystem::temp_directory_path()) / (prefix + "-XXXXXX");
    if (mkdtemp(name.data()) == nullptr) {
      files::refuse_file(name, std::string("cannot be created: ") + std::strerror(errno),
                         "point TMPDIR at a writable folder");
    }
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { files::remove_tree(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace tessera
