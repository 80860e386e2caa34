#include "integrations/models/same_values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <string>

namespace tessera::models {
namespace {

double value_of_half(uint64_t bits) {
  const auto exponent = static_cast<int>(bits >> 10 & 0x1f);
  const auto fraction = static_cast<double>(bits & 0x3ff);
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0x1f) {
    size = fraction == 0 ? std::numeric_limits<double>::infinity() : std::nan("");
  }
  return (bits & 0x8000) != 0 ? -size : size;
}

/// Some elements of a stored tensor.
class Piece {
 public:
  explicit Piece(const files::TensorInfo& info)
      : info_(info),
        is_half_(info.dtype == "F16"),
        width_(info.dtype == "F64"   ? 8
               : info.dtype == "F32" ? 4
                                     : 2) {}

  int64_t whole_numel() const { return info_.bytes / width_; }

  void read(const files::WeightFiles& weights, int64_t first, int64_t count) {
    bytes_.resize(count * width_);
    weights.read(info_.name, first * width_, std::as_writable_bytes(std::span(bytes_)));
  }

  bool has_bytes_of(const Piece& other) const {
    return info_.dtype == other.info_.dtype && bytes_ == other.bytes_;
  }

  double operator[](int64_t index) const {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes_[index * width_], width_);
    if (width_ == 8) return std::bit_cast<double>(bits);
    if (is_half_) return value_of_half(bits);
    return std::bit_cast<float>(static_cast<uint32_t>(width_ == 2 ? bits << 16 : bits));
  }

 private:
  const files::TensorInfo& info_;
  bool is_half_;
  int64_t width_;
  std::string bytes_;
};

}  // namespace

bool hold_same_values(const files::WeightFiles& weights, const files::TensorInfo& a,
                      const files::TensorInfo& b) {
  constexpr int64_t kPieceNumel = 1 << 18;
  Piece left(a);
  Piece right(b);
  for (int64_t first = 0; first < left.whole_numel(); first += kPieceNumel) {
    const int64_t count = std::min(kPieceNumel, left.whole_numel() - first);
    left.read(weights, first, count);
    right.read(weights, first, count);
    if (left.has_bytes_of(right)) continue;
    for (int64_t i = 0; i < count; ++i) {
      if (left[i] != right[i]) return false;
    }
  }
  return true;
}

}  // namespace tessera::models
