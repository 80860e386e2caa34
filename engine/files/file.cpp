#include "engine/files/file.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "engine/files/permissions.h"
#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::files {
namespace {

// Written data goes to the disk in windows, of which a few are under way at once.
constexpr int64_t kWindowBytes = 8 << 20;
constexpr int64_t kWindowsInFlight = 4;

std::string_view remedy_for(int error) {
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return "free space there, raise the limit, or choose a larger disk";
    case EMFILE:
      return "raise the limit on open files (ulimit -n)";
    case EIO:
      return "check the disk";
    default:
      return "check the path and its permissions";
  }
}

[[noreturn]] void fail_call(const std::filesystem::path& path, std::string_view action, int error) {
  refuse_file(path,
              "cannot be " + std::string(action) + ": " + std::generic_category().message(error),
              remedy_for(error));
}

// Makes a rename durable. Some file systems have no such operation, and need none.
void sync_parent(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const Descriptor fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd || (fsync(fd.get()) != 0 && errno != EINVAL)) fail_call(folder, "synced", errno);
}

}  // namespace

void refuse_file(const std::filesystem::path& path, const std::string& cause,
                 std::string_view remedy) {
  // A path may come from a damaged file.
  const std::string problem = shortened("'" + path.string() + "' " + cause, SIZE_MAX);
  throw FileError(problem + "; " + std::string(remedy) + ".");
}

std::string excerpt(std::string_view text) { return "'" + shortened(text, 200) + "'"; }

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::sort(entries.begin(), entries.end());
  return entries;
}

void create_folder(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.has_filename() ? path : path.parent_path();
  std::error_code ignored;
  if (folder.empty() || std::filesystem::is_directory(folder, ignored)) return;
  create_folder(folder.parent_path());
  const int error = mkdir(folder.c_str(), 0777) == 0 ? 0 : errno;
  // Another rank may have been quicker.
  if (!std::filesystem::is_directory(folder, ignored)) fail_call(folder, "created", error);
  sync_parent(folder);
}

void remove_tree(const std::filesystem::path& path) noexcept {
  const auto remove_entry = [](const char* entry, const struct stat*, int, FTW*) {
    std::remove(entry);
    return 0;
  };
  constexpr int kOpenFolders = 16;
  nftw(path.c_str(), remove_entry, kOpenFolders, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor taken(std::move(other));
  std::swap(fd_, taken.fd_);
  return *this;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), fd_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status {};
  if (!fd_ || fstat(fd_.get(), &status) != 0) fail_call(path_, "opened", errno);
  if (!S_ISREG(status.st_mode)) refuse_file(path_, "is not a regular file", "name a file");
  fcntl(fd_.get(), F_SETFL, 0);
  size_ = status.st_size;
}

void InputFile::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const int64_t count = TEMP_FAILURE_RETRY(pread(fd_.get(), into.data(), into.size(), offset));
    if (count < 0) fail_call(path_, "read", errno);
    if (count == 0)
      refuse_file(path_, "is truncated before byte " + std::to_string(offset), kGetAgain);
    offset += count;
    into = into.subspan(count);
  }
}

std::string InputFile::read_text(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string InputFile::read_clean_text() const {
  std::string text = clean_text(read_text(0, size_));
  if (const auto cause = why_not_text(text)) refuse_file(path_, *cause, kSaveAsUtf8);
  return text;
}

bool InputFile::starts_with(std::string_view bytes) const {
  return size_ >= std::ssize(bytes) && read_text(0, std::ssize(bytes)) == bytes;
}

OutputFile::OutputFile(std::filesystem::path path, const Sources& sources)
    : path_(std::move(path)), partial_path_(path_.string() + ".partial") {
  struct stat status {};
  if (!path_.has_filename() || (stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode))) {
    refuse_file(path_, "is not a regular file", "name a file to write");
  }
  unlink(partial_path_.c_str());  // Left by a run that was killed.
  fd_ = create_file(partial_path_, path_, sources);
  if (!fd_) fail("created");
}

OutputFile::~OutputFile() { discard(); }

void OutputFile::append(std::span<const std::byte> data) {
  require_open();
  while (!data.empty()) {
    const int64_t wanted = std::min(std::ssize(data), kWindowBytes - size_ % kWindowBytes);
    const int64_t count = TEMP_FAILURE_RETRY(write(fd_.get(), data.data(), wanted));
    if (count == 0) errno = EIO;
    if (count <= 0) fail("written");
    size_ += count;
    data = data.subspan(count);
    if (size_ % kWindowBytes == 0) write_behind();
  }
}

void OutputFile::publish() {
  require_open();
  if (TEMP_FAILURE_RETRY(fsync(fd_.get())) != 0) fail("written");
  if (std::rename(partial_path_.c_str(), path_.c_str()) != 0) fail("replaced");
  fd_ = Descriptor();
  sync_parent(path_);
}

void OutputFile::write_behind() {
  const int64_t newest = size_ - kWindowBytes;
  const int64_t oldest = newest - kWindowsInFlight * kWindowBytes;
  sync_window(newest, SYNC_FILE_RANGE_WRITE);
  if (oldest < 0) return;
  sync_window(oldest,
              SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  posix_fadvise(fd_.get(), oldest, kWindowBytes, POSIX_FADV_DONTNEED);
}

// A write error is reported only once, so fsync would not repeat one that is ignored here.
void OutputFile::sync_window(int64_t offset, unsigned flags) {
  if (TEMP_FAILURE_RETRY(sync_file_range(fd_.get(), offset, kWindowBytes, flags)) == 0) return;
  if (errno != ENOSYS && errno != EOPNOTSUPP) fail("written");
}

void OutputFile::require_open() const {
  if (fd_) return;
  throw UsageError("'" + path_.string() + "' is finished or has failed; write it anew.");
}

void OutputFile::discard() {
  if (!fd_) return;
  fd_ = Descriptor();
  unlink(partial_path_.c_str());
}

void OutputFile::fail(std::string_view action) {
  const int error = errno;
  discard();
  fail_call(path_, action, error);
}

void publish_text(const std::filesystem::path& path, std::string_view text,
                  const Sources& sources) {
  OutputFile file(path, sources);
  file.append(std::as_bytes(std::span(text)));
  file.publish();
}

}  // namespace tessera::files
