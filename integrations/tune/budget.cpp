#include "integrations/tune/budget.h"

#include <algorithm>
#include <cmath>

#include "engine/config/node.h"
#include "offload/memory_names.h"
#include "tessera/error.h"

namespace tessera::tune {
namespace {

constexpr double kUsableShare = 0.97;
constexpr int64_t kMiB = 1 << 20;

/// 0 for what is no unit.
double bytes_in(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b"))
    return 0;
  return std::pow(rest == "b" ? 1000 : 1024, power + 1);
}

}  // namespace

void Bytes::raise(MemoryTier tier, int64_t bytes) {
  (*this)[tier] = std::max((*this)[tier], bytes);
}

std::string excess(const Bytes& bytes, const Bytes& budget) {
  for (size_t tier = 0; tier < kMemoryTiers; ++tier) {
    if (static_cast<double>(bytes.on.at(tier)) >
        kUsableShare * static_cast<double>(budget.on.at(tier))) {
      return std::string("over the ") + offload::kTierNames.at(tier) + " budget";
    }
  }
  return "";
}

int64_t parse_size(std::string_view option, std::string_view text) {
  const size_t digits = text.find_last_of("0123456789. ") + 1;
  const double bytes = config::parse_number(text.substr(0, digits)).to_number().value_or(0) *
                       bytes_in(config::lower_case(text.substr(digits)));
  // A small bare number was surely meant in a larger unit.
  if (bytes < kMiB || bytes > 1e18) {
    throw UsageError(std::string(option) + ": " + config::brief({std::string(text)}) +
                     " is no size from 1 MiB to 1e18 bytes; write one like 24GiB or 500MB");
  }
  return std::llround(bytes);
}

std::string mebibytes(int64_t bytes) { return std::to_string((bytes + kMiB - 1) / kMiB); }

}  // namespace tessera::tune
