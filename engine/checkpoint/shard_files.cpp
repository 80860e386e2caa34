#include "engine/checkpoint/shard_files.h"

#include <algorithm>

namespace tessera::checkpoints {

const files::SafetensorsReader& ShardFiles::open(int rank) {
  if (const auto known = readers_.find(rank); known != readers_.end()) return known->second;
  const std::filesystem::path path = folder_ / shard_name(rank, sequence_);
  require_inside(folder_, path);
  return readers_.emplace(rank, path).first->second;
}

void ShardFiles::read(const std::string& name, const Piece& piece, Range part,
                      std::span<std::byte> into) {
  const files::SafetensorsReader& reader = open(piece.rank);
  const files::TensorInfo* info = reader.find(name);
  if (info == nullptr || info->bytes != piece.range.size() * piece.element_bytes) {
    files::refuse_file(reader.path(),
                       "does not hold " + files::excerpt(name) + " as its manifest says", kRestore);
  }
  reader.read(*info, (part.begin - piece.range.begin) * piece.element_bytes, into);
}

void ShardFiles::verify(const std::string& name, const Piece& piece, Range part) {
  const int64_t step = piece.chunk_numel();
  for (int64_t index = (part.begin - piece.range.begin) / step;; ++index) {
    const int64_t first = piece.range.begin + index * step;
    if (first >= part.end) return;
    const Range chunk{first, std::min(first + step, piece.range.end)};
    scratch_.resize(chunk.size() * piece.element_bytes);
    read(name, piece, chunk, scratch_);
    if (checksum(scratch_) == piece.checksums[index]) continue;
    files::refuse_file(open(piece.rank).path(), "is damaged in " + files::excerpt(name), kRestore);
  }
}

}  // namespace tessera::checkpoints
