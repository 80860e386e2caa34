#pragma once

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

// What a check's program learns from the bundle's driver, and what it tells it.
namespace tessera::bundle {

/// A rehearsal is small. It runs on whatever passes for a GPU, or else without one.
enum class Rehearsal { none, gpu, simulated };

/// From TESSERA_REHEARSAL, which is "gpu" or "simulated".
inline Rehearsal rehearsal() {
  const char* text = std::getenv("TESSERA_REHEARSAL");
  if (text == nullptr) return Rehearsal::none;
  return std::string_view(text) == "simulated" ? Rehearsal::simulated : Rehearsal::gpu;
}

template <class Size>
Size sized(const Size& full, const Size& small) {
  return rehearsal() == Rehearsal::none ? full : small;
}

/// A cell of the results.
struct Figure {
  std::string row;
  std::string column;
  double value = 0;
  std::optional<double> at_most = {};
  std::optional<double> at_least = {};

  /// NaN is within no limit.
  bool holds() const {
    return (!at_most || value <= *at_most) && (!at_least || value >= *at_least);
  }

  /// One line of standard output, written at once so that a later crash does not lose it.
  void print() const {
    std::printf("figure\t%s\t%s\t%.9g", row.c_str(), column.c_str(), value);
    if (at_most) std::printf("\t<=\t%.9g", *at_most);
    if (at_least) std::printf("\t>=\t%.9g", *at_least);
    std::printf("\n");
    std::fflush(stdout);
  }
};

}  // namespace tessera::bundle
