#include "engine/config/encoding.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "engine/files/file.h"
#include "engine/files/text.h"
#include "tessera/error.h"

namespace tessera::config {
namespace {

/// For a named pipe to get a writer. One that has a writer may take as long as it likes.
constexpr int kWriterWaitMilliseconds = 600'000;

/// Without a mark, UTF-16 shows in the zero half of the first character.
std::string_view missing_mark(std::string_view bytes) {
  if (bytes.size() < 2 || (bytes[0] == '\0') == (bytes[1] == '\0')) return "";
  return bytes[0] == '\0' ? files::kUtf16BigMark : files::kUtf16LittleMark;
}

}  // namespace

std::string read_bytes(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& cause) {
    throw ConfigError(path.string() + ": cannot read the config: " + cause);
  };
  const files::Descriptor fd(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!fd) refuse(std::generic_category().message(errno));
  pollfd readable{fd.get(), POLLIN, 0};
  TEMP_FAILURE_RETRY(poll(&readable, 1, kWriterWaitMilliseconds));
  fcntl(fd.get(), F_SETFL, 0);
  std::string bytes;
  std::array<char, 4096> piece{};
  while (bytes.size() <= kMaxBytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(fd.get(), piece.data(), piece.size()));
    if (count < 0) refuse(std::generic_category().message(errno));
    if (count == 0) break;
    bytes.append(piece.data(), count);
  }
  // Ranks that find a pipe drained must not go on with an empty config.
  if (std::error_code ignored; bytes.empty() && std::filesystem::is_fifo(path, ignored)) {
    refuse("it is a pipe that is empty, or that another process has read; name a file");
  }
  return bytes;
}

std::string decode(std::string_view bytes, const Origin& origin) {
  try {
    std::string text = files::clean_text(std::string(missing_mark(bytes)).append(bytes));
    if (text.find('\0') != std::string::npos) throw files::EncodingFlaw("holds zero bytes");
    return text;
  } catch (const files::EncodingFlaw& flaw) {
    throw ConfigError(locate(
        origin, "", "the config " + join({flaw.what(), std::string(files::kSaveAsUtf8)}, "; ")));
  }
}

}  // namespace tessera::config
