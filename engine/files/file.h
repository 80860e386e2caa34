#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace tessera::files {

/// An open regular file. Transfers are complete, or throw a FileError that names the file.
class File {
 public:
  File() = default;
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  /// Opens for reading.
  static File open(const std::filesystem::path& path);
  /// Opens for writing, empty.
  static File create(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;

  void read(int64_t offset, std::span<std::byte> into) const;
  std::string read_text(int64_t offset, int64_t bytes) const;
  void write(int64_t offset, std::span<const std::byte> from);

  /// Starts writing a range to disk, and waits for that. Neither makes it durable.
  void start_write_back(int64_t offset, int64_t bytes);
  void await_write_back(int64_t offset, int64_t bytes);

  /// Makes the file durable and renames it, durably too.
  void publish_as(const std::filesystem::path& path);

 private:
  File(std::filesystem::path path, int flags, const char* action);
  void sync();
  void sync_range(int64_t offset, int64_t bytes, unsigned flags);
  [[noreturn]] void fail(const char* action) const;

  std::filesystem::path path_;
  int fd_ = -1;
};

}  // namespace tessera::files
