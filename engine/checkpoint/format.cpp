#include "engine/checkpoint/format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <numeric>

namespace tessera::checkpoints {
namespace {

constexpr std::string_view kOpening = R"({"checksum":")";
constexpr size_t kDigits = 16;

}  // namespace

std::string checksum(std::span<const std::byte> data) {
  std::string digits(kDigits, '0');
  std::snprintf(digits.data(), kDigits + 1, "%016" PRIx64, XXH3_64bits(data.data(), data.size()));
  return digits;
}

std::string seal(const Json& manifest) {
  const std::string rest = "\"," + manifest.dump().substr(1) + "\n";
  return std::string(kOpening) + checksum(std::as_bytes(std::span(rest))) + rest;
}

bool is_sealed(std::string_view text) {
  if (!text.starts_with(kOpening) || text.size() < kOpening.size() + kDigits) return false;
  text.remove_prefix(kOpening.size());
  // A copy in text mode changes the line's end, and nothing else.
  const std::string rest = std::string(text.substr(kDigits, text.rfind('}') + 1 - kDigits)) + "\n";
  return text.substr(0, kDigits) == checksum(std::as_bytes(std::span(rest)));
}

Shape Shape::of(at::IntArrayRef sizes, at::IntArrayRef strides) {
  Shape shape{sizes.vec(), std::vector<int64_t>(sizes.size())};
  std::iota(shape.order.begin(), shape.order.end(), 0);
  // Dimensions of one element may have any stride, so they go first.
  const auto pace = [&](int64_t each) { return sizes[each] == 1 ? INT64_MAX : strides[each]; };
  std::ranges::stable_sort(shape.order, std::greater(), pace);
  const auto rest =
      std::ranges::find_if(shape.order, [&](int64_t each) { return sizes[each] != 1; });
  if (shape.numel() == 0 || std::is_sorted(rest, shape.order.end())) shape.order.clear();
  return shape;
}

at::Tensor Shape::view(const at::Tensor& flat) const {
  if (order.empty()) return flat.view(sizes);
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (auto each = order.rbegin(); each != order.rend(); ++each) {
    strides[*each] = stride;
    stride *= sizes[*each];
  }
  return flat.as_strided(sizes, strides);
}

Json from_double(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::to_string(value));
}

double to_double(const Json& value) {
  return value.is_string() ? std::strtod(value.get<std::string>().c_str(), nullptr)
                           : value.get<double>();
}

}  // namespace tessera::checkpoints
