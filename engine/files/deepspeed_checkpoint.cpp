#include "engine/files/deepspeed_checkpoint.h"

#include <algorithm>
#include <string>

#include "engine/files/file.h"

namespace tessera::files {
namespace {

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

}  // namespace tessera::files
