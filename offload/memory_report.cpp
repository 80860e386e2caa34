#include <iomanip>
#include <ostream>
#include <sstream>

#include "offload/memory_names.h"

namespace tessera {

MemoryUse MemoryReport::of(MemoryKind kind, MemoryTier tier) const {
  return use.at(static_cast<size_t>(kind)).at(static_cast<size_t>(tier));
}

MemoryUse MemoryReport::of(MemoryKind kind) const {
  MemoryUse total;
  for (const MemoryUse& tier : use.at(static_cast<size_t>(kind))) {
    total.bytes += tier.bytes;
    total.peak_bytes += tier.peak_bytes;
  }
  return total;
}

std::ostream& operator<<(std::ostream& out, const MemoryReport& report) {
  constexpr double kMiB = 1 << 20;
  constexpr int kLabelWidth = 18;
  constexpr int kWidth = 11;
  std::ostringstream table;
  table << std::fixed << std::setprecision(1) << std::left << std::setw(kLabelWidth) << "peak MiB"
        << std::right;
  for (const char* tier : offload::kTierNames) table << std::setw(kWidth) << tier;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind) {
    table << '\n'
          << std::left << std::setw(kLabelWidth) << offload::kKindNames.at(kind) << std::right;
    for (const MemoryUse& use : report.use.at(kind)) {
      table << std::setw(kWidth) << static_cast<double>(use.peak_bytes) / kMiB;
    }
  }
  if (report.pinned_bytes > 0) {
    table << "\npinned: " << static_cast<double>(report.pinned_bytes) / kMiB << " MiB";
  }
  return out << table.str() << '\n';
}

}  // namespace tessera
