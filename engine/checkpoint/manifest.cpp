#include "engine/checkpoint/manifest.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <utility>

#include "engine/files/deepspeed_checkpoint.h"
#include "engine/files/json_file.h"
#include "engine/files/safetensors.h"

namespace tessera::checkpoints {

Manifest::Manifest(const std::filesystem::path& folder) : path_(folder / kManifest) {
  require_inside(folder, path_);
  if (std::error_code ignored; !exists(path_, ignored)) files::refuse_deepspeed(folder);
  const std::string text = files::read_json_text(files::InputFile(path_));
  json_ = files::parse_json_object(path_, text);
  guarded([&] {
    const int64_t version = integer(json_.at("version"), "its version", 1, INT64_MAX);
    if (version > kVersion) {
      files::refuse_file(path_,
                         "has format version " + std::to_string(version) +
                             ", and this release reads up to " + std::to_string(kVersion),
                         "load it with a newer release of tessera");
    }
    if (!is_sealed(text)) refuse("does not match its checksum");
    sequence_ = integer(json_.at("sequence"), "its sequence", 1, INT64_MAX);
    ranks_ = static_cast<int>(elements_of(json_.at("ranks")).size());
    if (ranks_ == 0) refuse("lists no rank");
    for (const auto& [name, tensor] : members_of(json_.at("tensors"))) {
      tensors_.emplace(name, read_tensor(name, tensor));
    }
    json_.erase("tensors");
    lineage_ = read_lineage();
  });
}

Lineage Manifest::read_lineage() const {
  if (!records_lineage()) {
    const auto sum = json_.at("checksum").get<std::string>();
    return {sum, {{sum, 1}}};
  }
  const Json& recorded = json_.at("lineage");
  Lineage lineage{recorded.at("writer").get<std::string>()};
  for (const auto& [writer, count] : members_of(recorded.at("saves"))) {
    lineage.saves[writer] = integer(count, "its lineage", 1, INT64_MAX / 2);
  }
  if (lineage.number() == 0 || lineage.writer.empty() ||
      lineage.writer.find_first_not_of("0123456789abcdef") != std::string::npos) {
    refuse("has an impossible writer");
  }
  return lineage;
}

bool Manifest::saved_as_latest() const {
  std::error_code ignored;
  return json_.value("latest_as", Json()) ==
         std::filesystem::canonical(path_.parent_path(), ignored).filename().string();
}

int64_t Manifest::integer(const Json& value, const std::string& what, int64_t least,
                          int64_t most) const {
  if (!value.is_number_unsigned() || std::cmp_less(value.get<uint64_t>(), least) ||
      std::cmp_greater(value.get<uint64_t>(), most)) {
    refuse("has an impossible number in " + what);
  }
  return value.get<int64_t>();
}

Shape Manifest::read_shape(const std::string& what, const Json& tensor) const {
  const auto dimensions = [&](const char* key) {
    const auto& list = elements_of(tensor.at(key));
    if (list.size() > files::kMaxDimensions) {
      refuse("gives " + what + " more than the limit of " + std::to_string(files::kMaxDimensions) +
             " dimensions");
    }
    std::vector<int64_t> numbers(list.size());
    for (size_t i = 0; i < list.size(); ++i) numbers[i] = integer(list[i], what, 0, INT64_MAX);
    return numbers;
  };
  Shape shape{dimensions("shape")};
  if (tensor.contains("order")) shape.order = dimensions("order");
  std::vector<int64_t> own_order(shape.sizes.size());
  std::iota(own_order.begin(), own_order.end(), 0);
  constexpr int kWidestBits = 64;
  if (!files::bits_of(shape.sizes, kWidestBits) ||
      !(shape.order.empty() || std::ranges::is_permutation(shape.order, own_order))) {
    refuse("gives " + what + " an impossible shape");
  }
  return shape;
}

PiecedTensor Manifest::read_tensor(const std::string& name, const Json& tensor) const {
  const std::string what = files::excerpt(name);
  const auto require = [&](bool holds) {
    if (!holds) refuse("describes " + what + " in a way that cannot be");
  };
  PiecedTensor result{read_shape(what, tensor), {}};
  const int64_t numel = result.shape.numel();
  int64_t covered = 0;
  int next_rank = 0;
  for (const Json& each : elements_of(tensor.at("pieces"))) {
    Piece& piece = result.pieces.emplace_back();
    piece.rank = static_cast<int>(integer(each.at("rank"), what, next_rank, ranks_ - 1));
    piece.range = {integer(each.at("begin"), what, covered, covered),
                   integer(each.at("end"), what, covered, numel)};
    piece.dtype = each.at("dtype").get<std::string>();
    piece.element_bytes = files::dtype_bits(piece.dtype).value_or(0) / CHAR_BIT;
    piece.checksums = each.at("checksums").get<std::vector<std::string>>();
    require(piece.element_bytes > 0);
    const int64_t chunks = (piece.range.size() + piece.chunk_numel() - 1) / piece.chunk_numel();
    require(std::ssize(piece.checksums) == chunks);
    covered = piece.range.end;
    next_rank = piece.rank + 1;
  }
  require(covered == numel);
  return result;
}

void Manifest::list(std::vector<ModelEntry>& entries, const char* key, const std::string& prefix,
                    int rank) const {
  guarded([&] {
    for (const Json& entry : elements_of(json_.at(key))) {
      if (entry.value("excluded", false)) continue;
      const std::string common = prefix + entry.at("names").at(0).get<std::string>();
      const std::string own = rank_prefix(rank) + common;
      const std::string& stored = tensors_.contains(own) ? own : common;
      if (!tensors_.contains(stored)) refuse("lacks the tensor " + files::excerpt(stored));
      entries.push_back({entry.at("names").get<std::vector<std::string>>(),
                         stored,
                         {entry.value("resized", false), entry.value("retyped", false)}});
    }
  });
}

std::vector<ModelEntry> Manifest::model(int rank) const {
  std::vector<ModelEntry> entries;
  list(entries, "parameters", kWeights, rank);
  list(entries, "buffers", kBuffers, rank);
  return entries;
}

std::vector<ModelEntry> Manifest::late_buffers(int rank) const {
  std::vector<ModelEntry> entries;
  if (json_.contains("late_buffers")) list(entries, "late_buffers", kBuffers, rank);
  return entries;
}

void Manifest::guarded(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Json::exception& error) {
    refuse("is not a manifest as tessera writes it: " + files::excerpt(error.what()));
  }
}

void Manifest::refuse(const std::string& cause) const {
  files::refuse_file(path_, cause, kRestore);
}

}  // namespace tessera::checkpoints
