#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tessera::test {

inline constexpr uint32_t kMasked = 1U << 31;
inline constexpr uint64_t kRunsOn = uint64_t{1} << 63;

/// A token file, as docs/token-files.md describes it. Without the records' ends, of format 1.
inline std::string token_bytes(uint32_t vocab, const std::vector<uint32_t>& entries,
                               const std::optional<std::vector<uint64_t>>& ends = {}) {
  std::string bytes = "\x89TOKENS\n";
  const auto add = [&](uint64_t value, int count) {
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> (8 * i));
  };
  add(ends ? 2 : 1, 4);
  add(vocab, 4);
  add(entries.size(), 8);
  if (ends) add(ends->size(), 8);
  for (const uint32_t entry : entries) add(entry, 4);
  for (const uint64_t end : ends.value_or(std::vector<uint64_t>())) add(end, 8);
  return bytes;
}

}  // namespace tessera::test
