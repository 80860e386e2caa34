#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/kernels.h"

// The kernels' arithmetic written out plainly in double. It shares no code with them.
namespace tessera::kernels::reference {

double decode(uint32_t bits, Dtype dtype);

/// The nearest value that `dtype` holds, ties to even.
double nearest(double value, Dtype dtype);

/// The bits of nearest(value, dtype).
uint32_t encode(double value, Dtype dtype);

struct Element {
  double weight = 0;
  std::array<double, kStateSlots> state{};
};

Element updated(Element element, double gradient, const Rule& rule, int64_t step);

/// Each rule with every combination of the options that change its formula.
std::vector<Rule> all_rules();

}  // namespace tessera::kernels::reference
