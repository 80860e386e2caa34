find_package(hwy 1.0.3 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

tessera_target(tessera_kernels LAYER SOURCES *.cpp)
# OpenMP by its flag and not its library's path, so that LibTorch's own libgomp may serve both.
target_link_libraries(tessera_kernels PRIVATE hwy::hwy ${OpenMP_CXX_FLAGS})
# Without fused multiply-adds, every CPU and GPU computes the same weights.
target_compile_options(tessera_kernels PRIVATE ${OpenMP_CXX_FLAGS} -ffp-contract=off)

if(TESSERA_HAVE_CUDA)
  tessera_target(tessera_cuda LAYER SOURCES cuda/*.cpp cuda/*.cu LINK tessera_kernels)
  target_compile_definitions(tessera_cuda INTERFACE TESSERA_CUDA)
  target_link_libraries(tessera_cuda PRIVATE tessera_cudart)
  set(_nvcc_flags -fmad=false --expt-relaxed-constexpr
                  $<$<BOOL:${TESSERA_WERROR}>:--Werror=all-warnings>)
  target_compile_options(tessera_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${_nvcc_flags}>")
endif()
