#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/checkpoint/format.h"
#include "zero/parameter.h"
#include "zero/state_array.h"

namespace tessera::checkpoints {

/// The part of a tensor that this rank writes.
struct Entry {
  int64_t element_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  std::vector<Range> chunks() const { return range.chunks(kChunkBytes / element_bytes()); }

  std::string name;
  Shape shape;
  Range range;
  at::ScalarType dtype = at::kFloat;
  /// Elements within `range`, contiguous on the host, in `dtype`.
  std::function<at::Tensor(Range)> read;
};

/// What one rank puts into a checkpoint.
struct SavePlan {
  /// All of `tensor`, which may be anywhere.
  void add_whole(std::string name, const at::Tensor& tensor);
  /// This rank's shard of `parameter`, if it has any. `read` takes ranges of its unit.
  void add_shard(const std::string& name, const zero::Parameter& parameter, at::ScalarType dtype,
                 const std::function<at::Tensor(Range)>& read);
  /// The same out of an array of its unit.
  void add_shard(const std::string& name, const zero::Parameter& parameter, offload::Array& array);
  /// The same, with any exponents.
  void add_state(const std::string& name, const zero::Parameter& parameter,
                 zero::StateArray& state);

  int64_t bytes() const;
  /// Copies all entries' values, so that they no longer depend on the engine.
  void detach();

  std::vector<Entry> entries;
  std::string sharded;           ///< The names given to `add_shard`, which all ranks must share.
  Json own = Json::object();     ///< This rank's part of the manifest.
  Json common = Json::object();  ///< Only rank 0's copy is saved.
};

}  // namespace tessera::checkpoints
