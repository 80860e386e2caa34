find_package(hwy CONFIG REQUIRED)

tessera_target(kernels_reference LIBRARY SOURCES reference.cpp)

tessera_test(kernels_test SOURCES backends.cpp sums_test.cpp update_test.cpp
             LINK kernels_reference tessera_kernels hwy::hwy)

tessera_test(compute_test PCH torch
             SOURCES compute_test.cpp ../../offload/compute.cpp ../../offload/aten_kernels.cpp
             LINK kernels_reference tessera_kernels)

tessera_target(bench_kernels PROGRAM SOURCES bench_kernels.cpp
               LINK tessera_kernels benchmark::benchmark)
target_compile_options(bench_kernels PRIVATE ${OpenMP_CXX_FLAGS})
