#include "engine/checkpoint/reader.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "engine/checkpoint/compact_tensors.h"
#include "engine/checkpoint/shard_files.h"
#include "engine/config/hjson.h"
#include "engine/files/tensors.h"
#include "engine/files/weight_files.h"
#include "tessera/error.h"

namespace tessera::checkpoints {
namespace {

using NamedTensor = std::pair<const std::string, PiecedTensor>;

Stored stored_in(const std::shared_ptr<ShardFiles>& shards,
                 const std::shared_ptr<const NamedTensor>& tensor) {
  const auto dtype_of = [](const Piece& piece) { return files::dtype_named(piece.dtype).value(); };
  const std::vector<Piece>& pieces = tensor->second.pieces;
  // A rank that has masters writes fp32, and one that has none its 16-bit weights.
  at::ScalarType dtype = pieces.empty() ? at::kFloat : dtype_of(pieces.front());
  for (const Piece& piece : pieces) {
    if (dtype_of(piece) != dtype) dtype = at::kFloat;
  }
  const auto verify = [shards, tensor](Range range) {
    for (const Piece& piece : tensor->second.pieces) {
      if (!(piece.range & range).empty()) shards->verify(tensor->first, piece, piece.range & range);
    }
  };
  const auto read = [shards, tensor, dtype, dtype_of](Range range) {
    at::Tensor values = at::empty({range.size()}, dtype);
    for (const Piece& piece : tensor->second.pieces) {
      const Range part = piece.range & range;
      if (part.empty()) continue;
      const at::ScalarType own = dtype_of(piece);
      const at::Tensor place = values.narrow(0, part.begin - range.begin, part.size());
      const at::Tensor raw = own == dtype ? place : at::empty({part.size()}, own);
      shards->read(tensor->first, piece, part, files::bytes_of(raw));
      if (!raw.is_same(place)) place.copy_(raw);
    }
    return values;
  };
  return {tensor->second.shape, dtype, verify, read, tensor->first};
}

}  // namespace

at::Tensor Stored::whole() const {
  return read({0, shape.numel()}).as_strided(shape.sizes, shape.strides());
}

Reader::Reader(fs::path folder)
    : folder_(std::move(folder)), manifest_(std::make_shared<const Manifest>(folder_)) {
  const auto shards = std::make_shared<ShardFiles>(folder_, manifest_->sequence());
  for (const NamedTensor& tensor : manifest_->tensors()) {
    tensors_.emplace(tensor.first, stored_in(shards, {manifest_, &tensor}));
  }
  decode_compact_tensors(tensors_, *manifest_);
}

Config Reader::client_state() const {
  Config state;
  try {
    guarded([&] {
      state = config::Access::wrap(
          config::parse_saved(manifest().at("client_state").get<std::string>()));
    });
  } catch (const ConfigError& error) {
    manifest_->refuse("has a client_state that cannot be read: " + files::excerpt(error.what()));
  }
  return state;
}

const Stored* Reader::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

const Stored& Reader::at(const std::string& name) const {
  if (const Stored* stored = find(name)) return *stored;
  manifest_->refuse("lacks the tensor " + files::excerpt(name));
}

Catalogue Reader::catalogue_of(const std::vector<ModelEntry>& entries) const {
  Catalogue catalogue;
  for (const ModelEntry& entry : entries) {
    Stored stored = at(entry.stored);
    stored.changes = entry.changes;
    for (const std::string& name : entry.names) catalogue[name] = stored;
  }
  return catalogue;
}

Catalogue catalogue_of_files(const fs::path& path) {
  const auto weights = std::make_shared<const files::WeightFiles>(path);
  Catalogue catalogue;
  for (const std::string& name : weights->names()) {
    const files::TensorInfo& info = *weights->find(name);
    // Weights in 8-bit floats mean nothing without the scales that are stored beside them.
    const std::optional<at::ScalarType> dtype =
        info.dtype.starts_with("F8_") ? std::nullopt : files::dtype_named(info.dtype);
    // These files have no checksums. A tensor that the model does not use may be of any dtype.
    const auto verify = [path, name, dtype, spelt = info.dtype](Range /*range*/) {
      if (dtype) return;
      files::refuse_file(path, "holds " + files::excerpt(name) + " as " + spelt,
                         "dequantise it with its scale to F32, F16 or BF16");
    };
    const auto read = [weights, name, dtype](Range range) {
      at::Tensor values = at::empty({range.size()}, *dtype);
      weights->read(name, range.begin * values.element_size(), files::bytes_of(values));
      return values;
    };
    const files::Metadata& metadata = weights->metadata_beside(name);
    const Changes changes{metadata.contains(kResizedKey + name),
                          metadata.contains(kRetypedKey + name)};
    catalogue[name] = {{info.shape}, dtype.value_or(at::kByte), verify, read, name, changes};
  }
  return catalogue;
}

}  // namespace tessera::checkpoints
