#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "tessera/memory.h"

namespace tessera::tune {

/// One rank's bytes.
struct Bytes {
  int64_t& operator[](MemoryTier tier) { return on.at(static_cast<size_t>(tier)); }
  int64_t operator[](MemoryTier tier) const { return on.at(static_cast<size_t>(tier)); }
  void raise(MemoryTier tier, int64_t bytes);

  std::array<int64_t, kMemoryTiers> on = {};
};

inline constexpr std::array<MemoryTier, kMemoryTiers> kTiers = {MemoryTier::device,
                                                                MemoryTier::host, MemoryTier::nvme};
inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
inline constexpr Bytes kNoBudget = {{kUnlimited, kUnlimited, kUnlimited}};

/// "over the host budget" or the like, or empty if `bytes` fit with 3% to spare: peaks vary.
std::string excess(const Bytes& bytes, const Bytes& budget);

/// Reads 24GiB, 24G (the same), 1.5GB or a count of bytes. Throws `UsageError` naming `option`.
int64_t parse_size(std::string_view option, std::string_view text);

/// Whole MiB, rounded up.
std::string mebibytes(int64_t bytes);

}  // namespace tessera::tune
