find_package(hwy CONFIG REQUIRED)

tessera_target(kernels_reference LIBRARY SOURCES reference.cpp)
target_compile_options(kernels_reference PRIVATE -O2)

add_library(kernels_backends OBJECT backends.cpp)
target_link_libraries(kernels_backends PUBLIC kernels_reference tessera_kernels hwy::hwy GTest::gtest)
tessera_test(kernels_test SOURCES sums_test.cpp update_test.cpp LINK kernels_backends)
if(TESSERA_HAVE_CUDA)
  target_sources(kernels_backends PRIVATE cuda_backends.cpp)
  target_sources(kernels_test PRIVATE cuda_test.cpp)
  target_link_libraries(kernels_backends PUBLIC tessera_cuda tessera_cudart)
  # The simulated grid computes as a GPU does, and like one it stops at a misaligned vector.
  target_compile_options(kernels_backends PRIVATE -ffp-contract=off -fsanitize=alignment
                                                  -fsanitize-undefined-trap-on-error)
endif()

tessera_test(compute_test PCH torch SOURCES compact_test.cpp compute_test.cpp
             LINK kernels_backends tessera_offload LibTorch::all)

# The same tests again by name, so that ctest's summary says when they could not run.
foreach(program kernels_test compute_test)
  add_test(NAME ${program}_gpu COMMAND ${program} --gtest_filter=*Gpu)
  set_tests_properties(${program}_gpu PROPERTIES TIMEOUT 600
                       SKIP_REGULAR_EXPRESSION "no GPU;built without CUDA")
endforeach()

tessera_target(bench_kernels PROGRAM SOURCES bench_kernels.cpp
               LINK tessera_kernels benchmark::benchmark)
target_compile_options(bench_kernels PRIVATE -O2 ${OpenMP_CXX_FLAGS})
