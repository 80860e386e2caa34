#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "tessera/monitor.h"

namespace tessera::monitor {

/// A monitor that appends to files in a folder, and holds none of them open.
class FileMonitor : public Monitor {
 public:
  /// Creates the folder. Throws `FileError` if no file can be made there, naming `config_key`.
  FileMonitor(const std::filesystem::path& folder, std::string_view config_key);

  /// A checkpoint of so many samples was loaded. If training then goes on, it supersedes what an
  /// interrupted run had measured past that point.
  virtual void resume_at(int64_t samples) = 0;

 protected:
  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
};

/// Appends all of `bytes` to a file, which it creates if need be, or nothing. Throws `FileError`.
void append_to(const std::filesystem::path& path, std::string_view bytes);

/// CRC-32C.
uint32_t checksum_of(std::string_view bytes);

}  // namespace tessera::monitor
