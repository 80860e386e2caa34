#include "engine/checkpoint/reader.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <numeric>

#include "engine/files/json_file.h"
#include "engine/files/tensors.h"
#include "engine/files/weight_files.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

constexpr std::string_view kRestore = "restore it from a copy, or load an earlier tag";

bool is_possible(const Shape& shape) {
  std::vector<int64_t> dimensions(shape.sizes.size());
  std::iota(dimensions.begin(), dimensions.end(), 0);
  int64_t product = 1;
  for (const int64_t size : shape.sizes) {
    if (size < 0 || c10::mul_overflows(product, std::max<int64_t>(size, 1), &product)) return false;
  }
  return shape.order.empty() || std::ranges::is_permutation(shape.order, dimensions);
}

}  // namespace

/// What one rank wrote of a tensor.
struct Reader::Piece {
  int64_t width() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  int64_t chunk_numel() const { return kChunkBytes / width(); }

  int rank = 0;
  Range range;
  at::ScalarType dtype = at::kFloat;
  std::vector<std::string> checksums;
};

struct Reader::Shards {
  const files::SafetensorsReader& open(int rank) {
    if (const auto known = readers.find(rank); known != readers.end()) return known->second;
    const fs::path path = folder / shard_name(rank, sequence);
    require_inside(folder, path);
    return readers.emplace(rank, path).first->second;
  }

  void read(const std::string& name, const Piece& piece, Range part, std::span<std::byte> into) {
    const files::SafetensorsReader& reader = open(piece.rank);
    const files::TensorInfo* info = reader.find(name);
    if (info == nullptr || info->bytes != piece.range.size() * piece.width()) {
      files::refuse_file(reader.path(),
                         "does not hold " + files::excerpt(name) + " as its manifest says",
                         kRestore);
    }
    reader.read(*info, (part.begin - piece.range.begin) * piece.width(), into);
  }

  void verify(const std::string& name, const Piece& piece, Range part) {
    scratch.resize(kChunkBytes);
    const int64_t step = piece.chunk_numel();
    for (int64_t index = (part.begin - piece.range.begin) / step;; ++index) {
      const int64_t first = piece.range.begin + index * step;
      if (first >= part.end) return;
      const Range chunk{first, std::min(first + step, piece.range.end)};
      const std::span bytes = std::span(scratch).first(chunk.size() * piece.width());
      read(name, piece, chunk, bytes);
      if (checksum(bytes) == piece.checksums[index]) continue;
      files::refuse_file(open(piece.rank).path(), "is damaged in " + files::excerpt(name),
                         kRestore);
    }
  }

  fs::path folder;
  int64_t sequence = 0;
  std::map<int, files::SafetensorsReader> readers = {};
  std::vector<std::byte> scratch = {};
};

Reader::Reader(fs::path folder) : folder_(std::move(folder)) {
  require_inside(folder_, folder_ / kManifest);
  const files::InputFile file(folder_ / kManifest);
  files::refuse_mistaken_kind(file);
  manifest_ = files::read_json_object(file, 0, file.size());
  guarded([&] {
    const auto version = manifest_.at("version").get<int64_t>();
    if (version > kVersion) {
      files::refuse_file(
          file.path(),
          c10::str("has format version ", version, ", and this release reads up to ", kVersion),
          "load it with a newer release of tessera");
    }
    if (!is_sealed(file.read_text(0, file.size()))) refuse("does not match its checksum");
    if (ranks() == 0) refuse("lists no rank");
    shards_ = std::make_shared<Shards>(Shards{folder_, manifest_.at("sequence").get<int64_t>()});
    for (const auto& [name, tensor] : manifest_.at("tensors").items()) {
      tensors_.emplace(name, describe(name, tensor));
    }
    manifest_.erase("tensors");
  });
}

Stored Reader::describe(const std::string& name, const Json& tensor) const {
  Stored stored;
  stored.shape = {tensor.at("shape").get<std::vector<int64_t>>(),
                  tensor.value("order", std::vector<int64_t>())};
  const auto require = [&](bool holds) {
    if (!holds) refuse("describes " + files::excerpt(name) + " in a way that cannot be");
  };
  require(is_possible(stored.shape));
  auto pieces = std::make_shared<std::vector<Piece>>();
  int64_t covered = 0;
  for (const Json& each : tensor.at("pieces")) {
    const std::optional<at::ScalarType> dtype =
        files::dtype_named(each.at("dtype").get<std::string>());
    require(dtype.has_value());
    const Piece& piece =
        pieces->emplace_back(Piece{each.at("rank").get<int>(),
                                   {each.at("begin").get<int64_t>(), each.at("end").get<int64_t>()},
                                   *dtype,
                                   each.at("checksums").get<std::vector<std::string>>()});
    require(piece.range.begin == covered && piece.range.end >= covered);
    covered = piece.range.end;
    const int64_t size = piece.range.size();
    require(std::ssize(piece.checksums) == (size == 0 ? 0 : (size - 1) / piece.chunk_numel() + 1));
    // A rank that has masters writes fp32, and one that has none its 16-bit weights.
    stored.dtype = pieces->size() == 1 || stored.dtype == *dtype ? *dtype : at::kFloat;
  }
  require(covered == stored.shape.numel());
  stored.verify = [shards = shards_, name, pieces](Range range) {
    for (const Piece& piece : *pieces) {
      if (!(piece.range & range).empty()) shards->verify(name, piece, piece.range & range);
    }
  };
  stored.read = [shards = shards_, name, pieces, dtype = stored.dtype](Range range) {
    at::Tensor values = at::empty({range.size()}, dtype);
    for (const Piece& piece : *pieces) {
      const Range part = piece.range & range;
      if (part.empty()) continue;
      const at::Tensor place = values.narrow(0, part.begin - range.begin, part.size());
      const at::Tensor raw = piece.dtype == dtype ? place : at::empty({part.size()}, piece.dtype);
      shards->read(name, piece, part, files::bytes_of(raw));
      if (!raw.is_same(place)) place.copy_(raw);
    }
    return values;
  };
  return stored;
}

const Stored* Reader::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

const Stored& Reader::at(const std::string& name) const {
  if (const Stored* stored = find(name)) return *stored;
  refuse("lacks the tensor " + files::excerpt(name));
}

Catalogue Reader::model(int rank) const {
  Catalogue catalogue;
  guarded([&] {
    for (const auto& [kind, prefix] :
         {std::pair("parameters", kWeights), std::pair("buffers", kBuffers)}) {
      for (const Json& entry : manifest_.at(kind)) {
        if (entry.value("excluded", false)) continue;
        const std::string name = prefix + entry.at("names").at(0).get<std::string>();
        const Stored* own = find(rank_prefix(rank) + name);
        for (const Json& alias : entry.at("names"))
          catalogue[alias] = own != nullptr ? *own : at(name);
      }
    }
  });
  return catalogue;
}

void Reader::guarded(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Json::exception& error) {
    refuse("is not a manifest as tessera writes it: " + files::excerpt(error.what()));
  }
}

void Reader::refuse(const std::string& cause) const {
  files::refuse_file(folder_ / kManifest, cause, kRestore);
}

Catalogue catalogue_of_files(const fs::path& path) {
  const auto weights = std::make_shared<const files::WeightFiles>(path);
  Catalogue catalogue;
  for (const std::string& name : weights->names()) {
    const files::TensorInfo& info = *weights->find(name);
    const std::optional<at::ScalarType> dtype = files::dtype_named(info.dtype);
    // These files have no checksums. A tensor that the model does not use may be of any dtype.
    const auto verify = [path, name, dtype, spelt = info.dtype](Range /*range*/) {
      if (dtype) return;
      files::refuse_file(path, "holds " + files::excerpt(name) + " as " + spelt,
                         "convert it to F32, F16 or BF16");
    };
    const auto read = [weights, name, dtype](Range range) {
      at::Tensor values = at::empty({range.size()}, *dtype);
      weights->read(name, range.begin * values.element_size(), files::bytes_of(values));
      return values;
    };
    catalogue[name] = {{info.shape}, dtype.value_or(at::kByte), verify, read};
  }
  return catalogue;
}

}  // namespace tessera::checkpoints
