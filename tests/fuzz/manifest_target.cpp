#include <algorithm>

#include "engine/checkpoint/claims.h"
#include "engine/checkpoint/publishing.h"
#include "engine/checkpoint/shard_files.h"
#include "tests/files/raw_file.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

using checkpoints::Piece;

/// With the checksum that no fuzzer would hit, unless it has one or is no object.
std::string sealed(std::string_view text) {
  if (!text.starts_with('{') || text.starts_with(R"({"checksum)")) return std::string(text);
  const std::string rest = "\"," + std::string(text.substr(1)) + "\n";
  return R"({"checksum":")" + checkpoints::checksum(std::as_bytes(std::span(rest))) + rest;
}

void check_layout(const checkpoints::PiecedTensor& tensor, int ranks) {
  const std::vector<int64_t> strides = tensor.shape.strides();
  int64_t last = 0;
  for (size_t i = 0; i < strides.size(); ++i) last += (tensor.shape.sizes[i] - 1) * strides[i];
  const int64_t numel = tensor.shape.numel();
  promise(numel == 0 || last == numel - 1, "the strides reach the stored elements and no more");
  int64_t covered = 0;
  for (const Piece& piece : tensor.pieces) {
    promise(piece.range.begin == covered && piece.range.size() >= 0, "pieces follow one another");
    promise(piece.rank >= 0 && piece.rank < ranks, "a piece is of a saved rank");
    covered = piece.range.end;
  }
  promise(covered == numel, "the pieces cover the shape");
}

void load(const std::filesystem::path& folder) {
  const checkpoints::Manifest manifest(folder);
  for (const auto& entry : manifest.tensors()) check_layout(entry.second, manifest.ranks());
  for (const checkpoints::ModelEntry& entry : manifest.model(manifest.ranks() - 1)) {
    promise(!entry.names.empty() && manifest.tensors().contains(entry.stored),
            "a weight has a name and values");
  }
  checkpoints::ShardFiles shards(folder, manifest.sequence());
  for (const auto& [name, tensor] : manifest.tensors()) {
    for (const Piece& piece : tensor.pieces) {
      if (piece.range.empty()) continue;
      shards.verify(name, piece, piece.range);
      std::vector<std::byte> values(piece.range.size() * piece.element_bytes);
      shards.read(name, piece, piece.range, values);
      promise(checkpoints::checksum(values) == piece.checksums.at(0), "verified values are read");
    }
  }
}

}  // namespace

bool manifest_target(std::string_view input) {
  std::vector<std::string_view> parts = split(input);
  parts.resize(6);
  const std::filesystem::path root = put("run/latest", parts[0]).parent_path();
  const std::filesystem::path manifest = put("run/step1/manifest.json", sealed(parts[1]));
  for (const int rank : {0, 1}) {
    put("run/step1/" + checkpoints::shard_name(rank, 1),
        test::raw_safetensors(parts[2 + 2 * rank], parts[3 + 2 * rank]));
  }
  checkpoints::Lineage run;
  const bool loads = passes<FileError>([&] {
    const std::filesystem::path folder = checkpoints::find_checkpoint(root).value();
    promise(folder == manifest.parent_path(), "`latest` leads to a folder beside it");
    run.resume(checkpoints::inheritance_of(checkpoints::Manifest(folder), folder));
    load(folder);
  });
  // As the next save does after a kill.
  put("run/step1/tessera-unfinished", "");
  checkpoints::tidy(root);
  checkpoints::prune(root, run, 1);
  promise(std::filesystem::exists(manifest), "the last checkpoint is kept");
  if (loads) load(manifest.parent_path());
  return loads;
}

}  // namespace tessera::fuzz
