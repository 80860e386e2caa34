#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/format.h"
#include "zero/comm/mesh.h"

namespace tessera::checkpoints {

/// The part of a tensor that this rank writes.
struct Entry {
  std::string name;
  Shape shape;
  Range range;
  at::ScalarType dtype = at::kFloat;
  /// Elements within `range`, contiguous on the host, in `dtype`.
  std::function<at::Tensor(Range)> read;
};

/// All of `tensor`, which may be anywhere.
Entry whole_entry(std::string name, const at::Tensor& tensor);

/// What one rank puts into a checkpoint.
struct Draft {
  int64_t bytes() const;
  /// Copies all entries' values, so that they no longer depend on the engine.
  void detach();

  std::vector<Entry> entries;
  Json own = Json::object();     ///< This rank's part of the manifest.
  Json common = Json::object();  ///< Rank 0's counts.
};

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
