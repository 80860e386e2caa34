#include "engine/checkpoint/format.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <functional>
#include <numeric>

#include "engine/files/file.h"

namespace tessera::checkpoints {
namespace {

constexpr std::string_view kOpening = R"({"checksum":")";
constexpr size_t kDigits = 16;

}  // namespace

std::string shard_name(int rank, int64_t sequence) {
  return "rank" + std::to_string(rank) + ".save" + std::to_string(sequence) + ".safetensors";
}

void require_inside(const std::filesystem::path& folder, const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path outer = std::filesystem::canonical(folder, error);
  const std::filesystem::path inner = std::filesystem::canonical(path, error);
  // Whoever opens a path that does not exist says so.
  if (error ||
      std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end()) {
    return;
  }
  files::refuse_file(path, "is a link out of its checkpoint's folder", "put the file itself there");
}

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
  // An editor may drop or add line ends after the object.
  const std::string rest = std::string(text.substr(kDigits, text.rfind('}') + 1 - kDigits)) + "\n";
  return text.substr(0, kDigits) == checksum(std::as_bytes(std::span(rest)));
}

Shape Shape::of(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  Shape shape{{sizes.begin(), sizes.end()}, std::vector<int64_t>(sizes.size())};
  std::iota(shape.order.begin(), shape.order.end(), 0);
  // Dimensions of one element may have any stride, so they go first.
  const auto pace = [&](int64_t each) { return sizes[each] == 1 ? INT64_MAX : strides[each]; };
  std::ranges::stable_sort(shape.order, std::greater(), pace);
  const auto rest =
      std::ranges::find_if(shape.order, [&](int64_t each) { return sizes[each] != 1; });
  if (shape.numel() == 0 || std::is_sorted(rest, shape.order.end())) shape.order.clear();
  return shape;
}

int64_t Shape::numel() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

std::vector<int64_t> Shape::strides() const {
  std::vector<int64_t> result(sizes.size());
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    const size_t dimension = order.empty() ? i : order[i];
    result[dimension] = stride;
    stride *= std::max<int64_t>(1, sizes[dimension]);
  }
  return result;
}

Json from_double(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::to_string(value));
}

double to_double(const Json& value) {
  if (value.is_null()) return NAN;
  const bool is_word = value == "inf" || value == "-inf" || value == "nan" || value == "-nan";
  return is_word ? std::stod(value.get<std::string>()) : value.get<double>();
}

}  // namespace tessera::checkpoints
