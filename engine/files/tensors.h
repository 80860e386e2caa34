#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "tessera/error.h"

// Between LibTorch's tensors and what safetensors files hold.
namespace tessera::files {

inline constexpr std::array<std::pair<std::string_view, at::ScalarType>, 11> kDtypeNames = {{
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
    {"C64", at::kComplexFloat},
}};

inline std::optional<at::ScalarType> dtype_named(std::string_view name) {
  for (const auto& [known, dtype] : kDtypeNames) {
    if (known == name) return dtype;
  }
  return {};
}

/// `tensor` names it in the `UsageError` if the format lacks that dtype.
inline std::string name_of(at::ScalarType dtype, const std::string& tensor) {
  for (const auto& [name, known] : kDtypeNames) {
    if (known == dtype) return std::string(name);
  }
  throw UsageError(c10::str("\"", tensor, "\" is ", dtype,
                            ", which a safetensors file cannot hold; convert it"));
}

/// Of a contiguous host tensor.
inline std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace tessera::files
