#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "engine/monitor/journal.h"
#include "tessera/monitor.h"

namespace tessera::monitor {

/// A monitor that appends to files in a folder, and holds none of them open.
class FileMonitor : public Monitor {
 public:
  /// Creates the folder. Throws `FileError` if no file can be made there, naming `config_key`.
  FileMonitor(const std::filesystem::path& folder, std::string_view config_key, std::string writer);

  /// A checkpoint was loaded. If training then goes on, it supersedes what an interrupted run had
  /// measured past that point. See Note [Whose points].
  void resume_from(const Origin& origin);
  /// This run has a latest checkpoint of its own now. It may run beside `write`.
  void note_save();

 protected:
  const std::filesystem::path& folder() const { return folder_; }
  const Journal& journal() const { return journal_; }
  /// The checkpoint that `measurements` are the first to go past, or null.
  const Origin* passed_by(std::span<const Measurement> measurements) const;
  void forget_origin() { origin_.reset(); }

 private:
  std::filesystem::path folder_;
  Journal journal_;
  std::optional<Origin> origin_;
  bool is_attempt_ = false;  ///< It has resumed, and not saved since.
};

/// Appends all of `bytes` to a file, which it creates if need be, or nothing. Throws `FileError`.
void append_to(const std::filesystem::path& path, std::string_view bytes);

/// CRC-32C.
uint32_t checksum_of(std::string_view bytes);

}  // namespace tessera::monitor
