#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/table.h"
#include "kernels/kernels.h"

// nvcc compiles this code for the GPU, and the tests compile it for the host.
#ifdef __CUDACC__
#define TESSERA_DEVICE __device__ __forceinline__
#define TESSERA_UNROLL _Pragma("unroll")
#else
#define TESSERA_DEVICE inline
#define TESSERA_UNROLL
#endif

// Loads and stores of a few fp32 values in any Dtype. Each array is moved by one instruction where
// the pack is whole and aligned in it, and by elements otherwise.
namespace tessera::kernels::cuda {

/// `count` elements from index `at`, kPackNumel at most.
struct Pack {
  int64_t at;
  int count;
};

template <class T>
struct alignas(kPackNumel * sizeof(T)) Lanes {
  T lane[kPackNumel];
};
using Floats = Lanes<float>;

template <class T>
TESSERA_DEVICE bool is_one_vector(const T* array, Pack pack) {
  const auto address = reinterpret_cast<uintptr_t>(array + pack.at);
  return pack.count == kPackNumel && address % sizeof(Lanes<T>) == 0;
}

/// Lanes past the pack's end are zero.
template <class T>
TESSERA_DEVICE Lanes<T> load_lanes(const T* array, Pack pack) {
  if (is_one_vector(array, pack)) return *reinterpret_cast<const Lanes<T>*>(array + pack.at);
  Lanes<T> values{};
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) {
    if (i < pack.count) values.lane[i] = array[pack.at + i];
  }
  return values;
}

template <class T>
TESSERA_DEVICE void store_lanes(const Lanes<T>& values, T* array, Pack pack) {
  if (is_one_vector(array, pack)) {
    *reinterpret_cast<Lanes<T>*>(array + pack.at) = values;
    return;
  }
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) {
    if (i < pack.count) array[pack.at + i] = values.lane[i];
  }
}

TESSERA_DEVICE Floats widen(const Lanes<uint16_t>& bits, Dtype dtype) {
  Floats values;
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) {
    values.lane[i] = dtype == Dtype::bf16 ? __bfloat162float(__nv_bfloat16_raw{bits.lane[i]})
                                          : __half2float(__half_raw{bits.lane[i]});
  }
  return values;
}

TESSERA_DEVICE Lanes<uint16_t> narrow(const Floats& values, Dtype dtype) {
  Lanes<uint16_t> bits;
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) {
    bits.lane[i] = dtype == Dtype::bf16 ? __nv_bfloat16_raw(__float2bfloat16_rn(values.lane[i])).x
                                        : __half_raw(__float2half_rn(values.lane[i])).x;
  }
  return bits;
}

TESSERA_DEVICE Floats load(Input from, Pack pack) {
  if (from.dtype == Dtype::fp32) return load_lanes(static_cast<const float*>(from.data), pack);
  return widen(load_lanes(static_cast<const uint16_t*>(from.data), pack), from.dtype);
}

TESSERA_DEVICE void store(const Floats& values, Output to, Pack pack) {
  if (to.dtype == Dtype::fp32) return store_lanes(values, static_cast<float*>(to.data), pack);
  store_lanes(narrow(values, to.dtype), static_cast<uint16_t*>(to.data), pack);
}

/// What a store in `dtype` and a load would make of `values`.
TESSERA_DEVICE Floats round_to(const Floats& values, Dtype dtype) {
  return dtype == Dtype::fp32 ? values : widen(narrow(values, dtype), dtype);
}

}  // namespace tessera::kernels::cuda
