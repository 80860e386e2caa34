#include "engine/files/permissions.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>

namespace tessera::files {
namespace {

constexpr mode_t kReadAndWrite = 0666;

std::optional<struct stat> status_of(const std::filesystem::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return {};
  return status;
}

/// For a file that cannot have the group that its mode was meant for.
mode_t with_group_as_others(mode_t mode) { return mode & (~S_IRWXG | (mode & S_IRWXO) << 3); }

}  // namespace

Descriptor create_file(const std::filesystem::path& path, const std::filesystem::path& replaced,
                       const Sources& sources) {
  const std::optional<struct stat> older = status_of(replaced);
  mode_t mode = older ? older->st_mode & ACCESSPERMS : kReadAndWrite;
  std::optional<gid_t> group;
  if (older) group = older->st_gid;
  for (const std::filesystem::path& source : sources) {
    const std::optional<struct stat> status = status_of(source);
    if (!status) continue;
    // A source that is read-only is no reason to stop those who may read it from writing.
    const mode_t readers = status->st_mode & (S_IRGRP | S_IROTH);
    mode &= S_IRWXU | readers | readers >> 1 | readers >> 2;
    if (readers != S_IRGRP) continue;
    if (group.value_or(status->st_gid) != status->st_gid) mode = with_group_as_others(mode);
    group = group.value_or(status->st_gid);
  }
  Descriptor file(
      open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, older ? mode & S_IRWXU : mode));
  struct stat made {};
  if (!file || !group || fstat(file.get(), &made) != 0) return file;
  if (!older) mode = made.st_mode & ACCESSPERMS;
  if (made.st_gid != *group && fchown(file.get(), static_cast<uid_t>(-1), *group) != 0) {
    mode = with_group_as_others(mode);
  }
  fchmod(file.get(), mode);  // Some file systems have no modes.
  return file;
}

}  // namespace tessera::files
