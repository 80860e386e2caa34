#pragma once

#include "tests/cuda_mock/mock.h"

// For libraries whose headers are left out, so that a stub need not list the arguments it ignores.
namespace mock {

/// What every opaque handle points to.
inline char handle;

inline int launched(const char* name, cudaStream_t stream, const char* function, double flops = 0) {
  const Lock lock;
  count(name, stream, 0, function);
  compute(stream, flops);
  return 0;
}

}  // namespace mock

#define IGNORES(name) \
  int name() { return 0; }
#define ANSWERS(name, value) \
  int name(decltype(value)* to) { return mock::answer(to, value); }
