#pragma once

#include <string>

#include "engine/checkpoint/draft.h"
#include "engine/checkpoint/folder.h"
#include "zero/comm/mesh.h"

namespace tessera::checkpoints {

struct Destination {
  fs::path root;
  std::string tag;
  bool latest = true;
  int keep_last = 0;
};

/// Collective, under the mesh's tag `lane`, so any thread may call it. Throws `FileError` on every
/// rank if any could not write. See Note [Publishing].
void write(const Draft& draft, const Destination& destination, zero::Mesh& mesh, int lane);

}  // namespace tessera::checkpoints
