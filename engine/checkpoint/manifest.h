#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/checkpoint/format.h"
#include "engine/checkpoint/lineage.h"

namespace tessera::checkpoints {

/// What one rank wrote of a tensor.
struct Piece {
  int64_t chunk_numel() const { return kChunkBytes / element_bytes; }

  int rank = 0;
  Range range;
  std::string dtype;  ///< As safetensors spells it.
  int64_t element_bytes = 0;
  std::vector<std::string> checksums;  ///< One for each chunk.
};

struct PiecedTensor {
  Shape shape;
  std::vector<Piece> pieces;  ///< They follow one another, and cover the shape exactly.
};

struct ModelEntry {
  std::vector<std::string> names;  ///< Several if it is tied.
  std::string stored;              ///< The name of the tensor with its values.
  Changes changes = {};
};

/// A checkpoint's manifest. All that says where a tensor lies is checked on reading; the state of
/// the run is read from `json()`, inside `guarded`.
class Manifest {
 public:
  /// Throws `FileError` for one that is missing, damaged or of a later version.
  explicit Manifest(const std::filesystem::path& folder);

  /// Without its tensors.
  const Json& json() const { return json_; }
  int64_t sequence() const { return sequence_; }
  int ranks() const { return ranks_; }
  const std::map<std::string, PiecedTensor>& tensors() const { return tensors_; }

  /// One that records none counts as the only save of a writer of its own.
  const Lineage& lineage() const { return lineage_; }
  bool records_lineage() const { return json_.contains("lineage"); }
  /// False once its folder is copied or renamed, which makes that the user's.
  bool saved_as_latest() const;

  /// The weights and buffers that it holds, with the buffers of `rank`.
  std::vector<ModelEntry> model(int rank) const;
  /// The buffers that were registered after the run began, which are not among those.
  std::vector<ModelEntry> late_buffers(int rank) const;

  /// Runs `work`, and turns a surprise in the manifest's structure into a `FileError`.
  void guarded(const std::function<void()>& work) const;
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  int64_t integer(const Json& value, const std::string& what, int64_t least, int64_t most) const;
  Shape read_shape(const std::string& what, const Json& tensor) const;
  PiecedTensor read_tensor(const std::string& name, const Json& tensor) const;
  Lineage read_lineage() const;
  void list(std::vector<ModelEntry>& entries, const char* key, const std::string& prefix,
            int rank) const;

  std::filesystem::path path_;
  Json json_;
  int64_t sequence_ = 0;
  int ranks_ = 0;
  Lineage lineage_{.writer = ""};
  std::map<std::string, PiecedTensor> tensors_;
};

}  // namespace tessera::checkpoints
