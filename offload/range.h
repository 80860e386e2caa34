#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tessera::offload {

/// The elements from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;

  Range operator&(const Range& other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  /// Consecutive ranges of at most `limit` elements that cover this one.
  std::vector<Range> chunks(int64_t limit) const {
    std::vector<Range> result;
    for (int64_t at = begin; at < end; at = result.back().end) {
      result.push_back({at, at + std::min(limit, end - at)});
    }
    return result;
  }
};

}  // namespace tessera::offload
