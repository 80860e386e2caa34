#include "engine/model/matching.h"

#include <ATen/ops/allclose.h>

#include <algorithm>

#include "engine/files/tensors.h"

namespace tessera {

using checkpoints::Catalogue;
using checkpoints::Changes;
using checkpoints::Stored;
using offload::Range;

namespace {

bool same_elements(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() == b.dtype() && a.is_contiguous() && b.is_contiguous() &&
      std::ranges::equal(files::bytes_of(a), files::bytes_of(b))) {
    return true;
  }
  if (a.dtype() == b.dtype() && !a.is_floating_point()) return a.equal(b);
  return at::allclose(a.to(at::kDouble), b.to(at::kDouble), 0, 0, /*equal_nan=*/true);
}

bool same_values(const Stored& a, const Stored& b) {
  if (a.key == b.key) return true;
  if (a.shape.sizes != b.shape.sizes) return false;
  const Range all{0, a.shape.numel()};
  a.verify(all);
  b.verify(all);
  if (a.shape.order != b.shape.order) return same_elements(a.whole(), b.whole());
  return std::ranges::all_of(all.chunks(checkpoints::kChunkBytes / sizeof(float)),
                             [&](Range part) { return same_elements(a.read(part), b.read(part)); });
}

bool is_float8(at::ScalarType dtype) {
  return at::isFloatingType(dtype) && c10::elementSize(dtype) == 1;
}

[[noreturn]] void refuse_quantised(const ModelTensor& tensor, const Stored& stored,
                                   const std::filesystem::path& source) {
  files::refuse_file(
      source,
      c10::str("holds \"", tensor.name(), "\" as ", files::name_of(stored.dtype, tensor.name()),
               " and the model as ", tensor.tensor.scalar_type(),
               ", and quantised values mean nothing without their scale"),
      "dequantise them to F32, F16 or BF16, or use the unquantised weights");
}

/// Floating-point values may be rounded. Others must arrive as they are.
void require_convertible(const ModelTensor& buffer, at::ScalarType dtype, const Stored& stored,
                         const std::filesystem::path& source) {
  if (dtype == stored.dtype) return;
  const bool to_float = at::isFloatingType(dtype);
  if (is_float8(stored.dtype)) refuse_quantised(buffer, stored, source);
  if (to_float && at::isFloatingType(stored.dtype)) return;
  if (dtype == at::kComplexDouble || dtype == at::kComplexHalf) return;
  const at::Tensor values = stored.whole();
  // Masks are often stored as bytes.
  if (to_float && c10::elementSize(stored.dtype) == 1 &&
      !same_elements(values, values.to(at::kBool))) {
    refuse_quantised(buffer, stored, source);
  }
  if (!values.is_complex() && same_elements(values, values.to(dtype))) return;
  files::refuse_file(
      source,
      c10::str("holds \"", buffer.name(), "\" as ", files::name_of(stored.dtype, buffer.name()),
               ", with values that the model's ", dtype, " cannot hold"),
      "give both the same dtype, or quantise the file as the model expects");
}

}  // namespace

std::optional<Stored> take_for(const ModelTensor& tensor, Catalogue& catalogue,
                               TiedConflict conflict, const std::filesystem::path& source) {
  std::vector<std::string> names = tensor.names;
  if (!tensor.second_name.empty()) names.push_back(tensor.second_name);
  Catalogue::node_type first;
  for (const std::string& name : names) {
    const auto found = catalogue.find(name);
    if (found == catalogue.end()) continue;
    if (first.empty()) {
      first = catalogue.extract(found);
    } else if (same_values(first.mapped(), found->second)) {
      catalogue.erase(found);
    } else if (conflict == TiedConflict::error) {
      files::refuse_file(source,
                         c10::str("has different values for \"", first.key(), "\" and \"", name,
                                  "\", which are one tied tensor in the model"),
                         "untie them in the model, or keep only one of them in the file");
    }
  }
  if (first.empty()) return {};
  return std::move(first.mapped());
}

void require_fits_parameter(const ModelTensor& parameter, at::IntArrayRef sizes,
                            const Stored& stored, const std::filesystem::path& source) {
  stored.verify({0, 0});  // It names a dtype that cannot be read at all.
  if (!at::isFloatingType(stored.dtype) || is_float8(stored.dtype)) {
    refuse_quantised(parameter, stored, source);
  }
  checkpoints::require_shape(parameter.name(), sizes, stored, source);
}

TensorMeta meta_for_buffer(const ModelTensor& buffer, Changes changes, const Stored& stored,
                           const std::filesystem::path& source) {
  stored.verify({0, stored.shape.numel()});
  const at::Tensor& tensor = buffer.tensor;
  const bool placeholder = tensor.numel() == 0;
  if (tensor.sizes() != at::IntArrayRef(stored.shape.sizes) && !placeholder && !changes.resized &&
      !stored.changes.resized) {
    files::refuse_file(source, checkpoints::shapes_of(buffer.name(), tensor.sizes(), stored),
                       "build the model that it is for, or resize that buffer before loading");
  }
  const bool both_float = tensor.is_floating_point() && at::isFloatingType(stored.dtype);
  const bool retypes = changes.retyped || stored.changes.retyped || (placeholder && !both_float);
  TensorMeta meta{stored.shape.sizes, retypes ? stored.dtype : tensor.scalar_type()};
  require_convertible(buffer, meta.dtype, stored, source);
  return meta;
}

}  // namespace tessera
