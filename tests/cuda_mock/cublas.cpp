// cuBLAS and cuBLASLt, as far as LibTorch calls them.

#include "tests/cuda_mock/stubs.h"

using namespace mock;

namespace {

thread_local cudaStream_t blas_stream = nullptr;

struct Layout {
  double rows, columns;
};

}  // namespace

#define GEMM(name) \
  int name() { return launched("gemm", blas_stream, #name); }
#define TIMED_GEMM(name)                                          \
  int name(void*, int, int, int m, int n, int k) {                \
    return launched("gemm", blas_stream, #name, 2.0 * m * n * k); \
  }

extern "C" {

ANSWERS(cublasCreate_v2, &handle)
IGNORES(cublasDestroy_v2)
IGNORES(cublasSetMathMode)
IGNORES(cublasSetPointerMode_v2)
IGNORES(cublasSetWorkspace_v2)
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }
int cublasSetStream_v2(void*, cudaStream_t stream) { return blas_stream = stream, 0; }
TIMED_GEMM(cublasGemmEx)
GEMM(cublasGemmStridedBatchedEx)
TIMED_GEMM(cublasSgemm_v2)
GEMM(cublasSgemmEx)
GEMM(cublasSgemmStridedBatched)
GEMM(cublasSgemv_v2)
GEMM(cublasSdot_v2)
GEMM(cublasDotEx)
GEMM(cublasDgemm_v2)
GEMM(cublasDgemmStridedBatched)
GEMM(cublasDgemv_v2)
GEMM(cublasDdot_v2)

ANSWERS(cublasLtMatmulDescCreate, &handle)
ANSWERS(cublasLtMatmulPreferenceCreate, &handle)
int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) {
  return *layout = new Layout{static_cast<double>(rows), static_cast<double>(columns)}, 0;
}
IGNORES(cublasLtMatmulDescDestroy)
IGNORES(cublasLtMatmulDescSetAttribute)
IGNORES(cublasLtMatmulPreferenceDestroy)
IGNORES(cublasLtMatmulPreferenceSetAttribute)
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
IGNORES(cublasLtMatrixLayoutSetAttribute)
int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, Layout*, void*, void*, Layout*,
                   void*, Layout* d, void*, void*, size_t, cudaStream_t stream) {
  return launched("gemm", stream, __func__, 2 * a->rows * a->columns * d->columns);
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}

}  // extern "C"
