#include "tests/kernels/backends.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "tests/kernels/fixture.h"

namespace tessera::kernels {
namespace {

Backend simd_backend(int64_t target) {
  return {.name = hwy::TargetName(target), .select = [target] {
            hwy::SetSupportedTargetsForTest(target);
            return "";
          }};
}

std::vector<Backend> all_backends() {
  std::vector<Backend> backends;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back(simd_backend(target));
  }
#ifdef TESSERA_CUDA
  for (const Backend& backend : cuda_backends()) backends.push_back(backend);
#else
  backends.push_back({.name = "Gpu", .select = [] { return "built without CUDA kernels"; }});
#endif
  return backends;
}

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(all_backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tessera::kernels
