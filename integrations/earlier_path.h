#pragma once

#include <filesystem>
#include <string>

namespace tessera {

/// Where to set aside what an earlier run wrote: the first of `before`earlier1`after`,
/// `before`earlier2`after` and so on that does not exist.
inline std::filesystem::path earlier_path(const std::string& before,
                                          const std::string& after = "") {
  for (int number = 1;; ++number) {
    std::filesystem::path path = before;
    (path += "earlier" + std::to_string(number)) += after;
    if (std::error_code ignored; !exists(symlink_status(path, ignored))) return path;
  }
}

}  // namespace tessera
