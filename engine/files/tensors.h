#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "tessera/error.h"

// Between LibTorch's tensors and what safetensors files hold.
namespace tessera::files {

/// Every dtype of the format whose elements fill whole bytes.
inline constexpr std::array<std::pair<std::string_view, at::ScalarType>, 19> kDtypeNames = {{
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
    {"C64", at::kComplexFloat},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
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
