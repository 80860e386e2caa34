#include "integrations/command/train/text_file.h"

#include <array>
#include <cstdlib>
#include <string_view>

#include "engine/files/file.h"
#include "engine/files/mistaken_kind.h"
#include "engine/files/text.h"
#include "offload/host/limits.h"

namespace tessera::training {
namespace {

struct ForeignFormat {
  std::string_view start;
  const char* name;
};

constexpr std::array<ForeignFormat, 6> kForeignFormats = {{
    {"\x1f\x8b\x08", "a gzip archive"},
    {"\x28\xb5\x2f\xfd", "a zstd archive"},
    {"\xfd\x37zXZ", "an xz archive"},
    {"PK\x03\x04", "a zip archive or an Office document"},
    {"PAR1\x15", "a Parquet table"},
    {"%PDF-", "a PDF document"},
}};

/// Without a byte-order mark, UTF-16 shows in the zero byte that goes with each ASCII character.
bool looks_like_utf16(std::string_view bytes) {
  const std::string_view head = bytes.substr(0, 4096);
  std::array<int64_t, 2> zeros = {};
  for (size_t i = 0; i < head.size(); ++i) zeros[i % 2] += head[i] == '\0' ? 1 : 0;
  return 16 * std::abs(zeros[0] - zeros[1]) > static_cast<int64_t>(head.size());
}

}  // namespace

std::string read_clean_text(const std::filesystem::path& path) {
  const files::InputFile file(path);
  if (files::is_lfs_pointer(file)) {
    files::refuse_file(path, "is a Git LFS pointer", files::kPullLfs);
  }
  for (const ForeignFormat& format : kForeignFormats) {
    if (!file.starts_with(format.start)) continue;
    files::refuse_file(path, std::string("is ") + format.name, "save its text as UTF-8");
  }
  if (file.size() > offload::available_host_bytes()) {
    files::refuse_file(path, "is larger than the free memory, where text is held whole",
                       "give a part of it, or make a token file with tools/make_tokens.py");
  }
  std::string text = file.read_clean_text();
  if (looks_like_utf16(text)) {
    files::refuse_file(path, "looks like UTF-16 without a byte-order mark", files::kSaveAsUtf8);
  }
  return text;
}

}  // namespace tessera::training
