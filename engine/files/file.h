#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera::files {

/// Throws a FileError that names the file.
[[noreturn]] void refuse_file(const std::filesystem::path& path, const std::string& cause,
                              std::string_view remedy);

/// The remedy for a damaged file.
inline constexpr std::string_view kGetAgain = "download, copy or save it again";

/// Text from a file, fit for a message: in quotes, short, and without control characters.
std::string excerpt(std::string_view text);

/// What lies in `folder`, sorted. Nothing if it cannot be listed.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

/// Creates `path` and the folders above it, durably, unless they exist.
void create_folder(const std::filesystem::path& path);

/// Removes what it can of `path` and all below it, and follows no link. LibTorch's wheels export a
/// `std::filesystem::remove_all` of their own, which crashes.
void remove_tree(const std::filesystem::path& path) noexcept;

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

/// A regular file, open for reading from several threads. A read is complete or throws FileError.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  int descriptor() const { return fd_.get(); }

  void read(int64_t offset, std::span<std::byte> into) const;
  std::string read_text(int64_t offset, int64_t bytes) const;
  /// All of it, through `clean_text`. Throws FileError unless it is UTF-8 text.
  std::string read_clean_text() const;
  bool starts_with(std::string_view bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor fd_;
  int64_t size_ = 0;
};

/// The files that a new one is made from. Whoever may not read one of them may not read it.
using Sources = std::vector<std::filesystem::path>;

/// A file that is written as `path`.partial and takes its name once it is whole and durable.
/// After a failure, or without publish(), it is removed and an older file at `path` is untouched.
/// From its first byte it has that older file's mode and group, narrowed by `sources`.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, const Sources& sources = {});
  OutputFile(OutputFile&&) = default;
  ~OutputFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  /// Sends the data on to the disk as it comes, and keeps little of it in the page cache.
  void append(std::span<const std::byte> data);
  void publish();

 private:
  void write_behind();
  void sync_window(int64_t offset, unsigned flags);
  void require_open() const;
  void discard();
  [[noreturn]] void fail(std::string_view action);

  std::filesystem::path path_;
  std::filesystem::path partial_path_;
  Descriptor fd_;
  int64_t size_ = 0;
};

/// Replaces the file's text durably and at once.
void publish_text(const std::filesystem::path& path, std::string_view text,
                  const Sources& sources = {});

}  // namespace tessera::files
