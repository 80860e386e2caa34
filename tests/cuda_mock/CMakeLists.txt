# The mock follows the interface of CUDA 13, and can stand in only for a shared runtime.
find_path(LibTorch_NCCL_INCLUDE_DIR nccl.h
          HINTS "${LibTorch_LIBRARY_DIR}/../../nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
if(NOT TESSERA_SHARED_CUDART OR NOT CUDAToolkit_VERSION_MAJOR EQUAL 13
   OR NOT LibTorch_NCCL_INCLUDE_DIR)
  message(STATUS "tessera: no mock of CUDA, which takes nvcc, nccl.h and LibTorch for CUDA 13")
  return()
endif()

file(GLOB _sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_mock SHARED ${_sources})
target_include_directories(cuda_mock SYSTEM PUBLIC "${LibTorch_NCCL_INCLUDE_DIR}"
                                                   ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(cuda_mock PRIVATE -O2)
# In a folder of its own, where only `run` makes a program look.
set_target_properties(cuda_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cuda_mock")
add_custom_command(TARGET cuda_mock POST_BUILD
                   COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1
                           "$<TARGET_FILE_DIR:cuda_mock>/libnvidia-ml.so.1" VERBATIM)

tessera_target(mock_cases PROGRAM PCH torch SOURCES suite/*.cpp LINK tessera::tessera)
# One case calls NCCL itself, and through LibTorch's process group.
target_link_libraries(mock_cases PRIVATE cuda_mock "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so")
foreach(suite Modes Collectives Programs Devices Exits Endings TheMock)
  add_test(NAME mock_${suite}
           COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/suite/mock_test.py"
                   "${PROJECT_BINARY_DIR}" ${suite})
  set_tests_properties(mock_${suite} PROPERTIES TIMEOUT 900 PROCESSORS 2)
endforeach()
