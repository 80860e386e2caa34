#include "integrations/command/train/text_file.h"

#include "engine/files/file.h"
#include "offload/host/limits.h"

namespace tessera::training {

std::string read_clean_text(const std::filesystem::path& path) {
  const files::InputFile file(path);
  if (file.size() > offload::available_host_bytes()) {
    files::refuse_file(path, "is larger than the free memory, where text is held whole",
                       "give a part of it, or make a token file with tools/make_tokens.py");
  }
  return file.read_clean_text();
}

}  // namespace tessera::training
