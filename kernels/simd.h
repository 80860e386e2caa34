#pragma once

#include <cstdint>

#include "kernels/kernels.h"
#include "kernels/prepared.h"

// One thread's pass over elements [begin, end) of a job, on the best instruction set of this CPU.
namespace tessera::kernels::simd {

void update(const PreparedUpdate& job, int64_t begin, int64_t end);
double sum_squares(const NormJob& job, int64_t begin, int64_t end);
uint32_t checksum(const NormJob& job, int64_t begin, int64_t end);
void weighted_sum(const SumJob& job, int64_t begin, int64_t end);

}  // namespace tessera::kernels::simd
