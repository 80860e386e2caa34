#include "engine/files/mistaken_kind.h"

#include <algorithm>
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

bool has_deepspeed_name(const std::filesystem::path& file) {
  const std::string name = file.filename();
  return name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt");
}

}  // namespace

bool is_deepspeed_tag(const std::filesystem::path& folder) {
  return std::ranges::any_of(entries_of(folder), has_deepspeed_name);
}

void refuse_deepspeed(const std::filesystem::path& path) {
  if (has_deepspeed_name(path) || is_deepspeed_tag(path) ||
      std::ranges::any_of(entries_of(path), is_deepspeed_tag)) {
    refuse_file(path, "holds a DeepSpeed checkpoint, which tessera cannot read",
                "convert its weights to safetensors with the script under \"From DeepSpeed\" in "
                "docs/checkpoints.md, and give that file to load_weights");
  }
}

void refuse_mistaken_kind(const InputFile& file) {
  for (const MistakenKind& mistake : kMistakenKinds) {
    if (file.starts_with(mistake.start)) {
      refuse_deepspeed(file.path());
      refuse_file(file.path(), std::string("is ") + mistake.kind, mistake.remedy);
    }
  }
}

bool is_lfs_pointer(const InputFile& file) { return file.starts_with(kLfsStart); }

}  // namespace tessera::files
