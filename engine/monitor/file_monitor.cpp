#include "engine/monitor/file_monitor.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <boost/crc.hpp>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>

#include "engine/files/file.h"

namespace tessera::monitor {

FileMonitor::FileMonitor(const std::filesystem::path& folder, std::string_view config_key,
                         std::string writer)
    : folder_(std::filesystem::absolute(folder.empty() ? "." : folder)),
      journal_(folder_, std::move(writer)) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (!error) {
    std::string probe = folder_ / ".tessera-XXXXXX";
    if (const files::Descriptor file(mkostemp(probe.data(), O_CLOEXEC)); file) {
      unlink(probe.c_str());
      return;
    }
    error.assign(errno, std::generic_category());
  }
  files::refuse_file(folder_, "cannot be written: " + error.message(),
                     "point " + std::string(config_key) + ".output_path at a writable folder");
}

void FileMonitor::resume_from(const Origin& origin) {
  origin_ = origin;
  is_attempt_ = true;
  const auto lock = journal_.lock();
  journal_.note_resume(origin);
}

void FileMonitor::note_save() {
  if (!is_attempt_) return;
  const auto lock = journal_.lock();
  journal_.note_save();
  is_attempt_ = false;
}

const Origin* FileMonitor::passed_by(std::span<const Measurement> measurements) const {
  const auto is_past = [&](const Measurement& each) { return each.samples > origin_->samples; };
  return origin_ && std::ranges::any_of(measurements, is_past) ? &*origin_ : nullptr;
}

void append_to(const std::filesystem::path& path, std::string_view bytes) {
  const auto fail = [&](int error) {
    files::refuse_file(path, "cannot be written: " + std::generic_category().message(error),
                       "check its folder and the free space there");
  };
  // Without O_NONBLOCK, opening a pipe would wait for a reader.
  const files::Descriptor file(
      open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0666));
  if (!file) fail(errno);
  const off_t before = lseek(file.get(), 0, SEEK_END);
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
    if (count <= 0) {
      const int error = count < 0 ? errno : EIO;
      [[maybe_unused]] const int ignored = ftruncate(file.get(), before);
      fail(error);
    }
    bytes.remove_prefix(static_cast<size_t>(count));
  }
}

uint32_t checksum_of(std::string_view bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

}  // namespace tessera::monitor
