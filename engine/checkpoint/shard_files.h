#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/manifest.h"
#include "engine/files/safetensors.h"

namespace tessera::checkpoints {

/// The files of a checkpoint's ranks, each opened when a part of it is first wanted. `part` lies
/// within the piece, and both calls throw `FileError`.
class ShardFiles {
 public:
  ShardFiles(std::filesystem::path folder, int64_t sequence)
      : folder_(std::move(folder)), sequence_(sequence) {}

  /// It does not verify them.
  void read(const std::string& name, const Piece& piece, Range part, std::span<std::byte> into);
  /// Compares each chunk that `part` touches with its checksum.
  void verify(const std::string& name, const Piece& piece, Range part);

 private:
  const files::SafetensorsReader& open(int rank);

  std::filesystem::path folder_;
  int64_t sequence_;
  std::map<int, files::SafetensorsReader> readers_;
  std::vector<std::byte> scratch_;
};

}  // namespace tessera::checkpoints
