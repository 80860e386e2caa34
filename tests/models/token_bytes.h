#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::test {

inline constexpr uint32_t kMasked = 1U << 31;

/// A token file, as docs/models.md describes it.
inline std::string token_bytes(uint32_t vocab, const std::vector<uint32_t>& entries) {
  std::string bytes = "\x89TOKENS\n";
  const auto add = [&](uint64_t value, int count) {
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> (8 * i));
  };
  add(1, 4);
  add(vocab, 4);
  add(entries.size(), 8);
  for (const uint32_t entry : entries) add(entry, 4);
  return bytes;
}

}  // namespace tessera::test
