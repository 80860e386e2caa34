#include "engine/files/mistaken_kind.h"

#include <array>
#include <string>
#include <string_view>

namespace tessera::files {
namespace {

struct MistakenKind {
  std::string_view start;
  const char* kind;
  const char* remedy;
};

constexpr std::string_view kLfsStart = "version https://git-lfs";
constexpr const char* kConvert = "convert it with Python's safetensors.torch.save_file";
constexpr std::array<MistakenKind, 8> kMistakenKinds{{
    {kLfsStart, "a Git LFS pointer", kPullLfs},
    {"PK\x03\x04", "a zip archive, as torch.save writes", kConvert},
    {"\x80\x02", "a Python pickle", kConvert},
    {"\x80\x03", "a Python pickle", kConvert},
    {"\x80\x04", "a Python pickle", kConvert},
    {"\x80\x05", "a Python pickle", kConvert},
    {"GGUF", "a GGUF file", "use the model's safetensors files"},
    {"<!", "a web page", "download the file itself, not the page about it"},
}};

}  // namespace

void refuse_mistaken_kind(const InputFile& file) {
  for (const MistakenKind& mistake : kMistakenKinds) {
    if (file.starts_with(mistake.start)) {
      refuse_file(file.path(), std::string("is ") + mistake.kind, mistake.remedy);
    }
  }
}

bool is_lfs_pointer(const InputFile& file) { return file.starts_with(kLfsStart); }

}  // namespace tessera::files
