# Decides whether the GPU code is built, which takes a CUDA build of LibTorch and a CUDA toolkit.
# Without it, updates on a GPU run as ATen operators and ranks exchange through host memory.
#
#   TESSERA_HAVE_CUDA   the CUDA language is enabled, and LibTorch::c10_cuda has its streams
#   TESSERA_HAVE_NCCL   LibTorch::nccl has c10d's ProcessGroupNCCL

option(TESSERA_CUDA "Build the CUDA kernels, if LibTorch and the machine allow" ON)
option(TESSERA_NCCL "With them, build the NCCL transport" ON)
set(TESSERA_HAVE_CUDA OFF)
set(TESSERA_HAVE_NCCL OFF)

find_library(LibTorch_CUDA_LIBRARY torch_cuda HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_library(LibTorch_C10_CUDA_LIBRARY c10_cuda HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
if(NOT TESSERA_CUDA OR NOT LibTorch_CUDA_LIBRARY OR NOT LibTorch_C10_CUDA_LIBRARY)
  message(STATUS "tessera: no GPU code, since TESSERA_CUDA is off or LibTorch is a CPU build")
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} "${CUDAToolkit_NVCC_EXECUTABLE}")
  endif()
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # Look again next time.
  message(NOTICE "tessera: found no nvcc 12 or later that works with this compiler, so there will "
                 "be no CUDA kernels or NCCL. GPUs still work, but slower.")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # With PTX, which any later GPU can run.
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# The kernels share LibTorch's runtime. Only an nvcc of another major version needs its own.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
libtorch_find_cudart(TESSERA_SHARED_CUDART ${CUDAToolkit_VERSION_MAJOR})
add_library(tessera_cudart INTERFACE IMPORTED GLOBAL)
target_include_directories(tessera_cudart INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tessera_cudart INTERFACE
                      "$<IF:$<BOOL:${TESSERA_SHARED_CUDART}>,${TESSERA_SHARED_CUDART},CUDA::cudart_static>")

add_library(LibTorch::c10_cuda INTERFACE IMPORTED GLOBAL)
target_include_directories(LibTorch::c10_cuda INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(LibTorch::c10_cuda INTERFACE LibTorch::cpu "${LibTorch_C10_CUDA_LIBRARY}")
set(TESSERA_HAVE_CUDA ON)

# It must be the nccl.h that LibTorch was built with, so that of a wheel or of conda comes first.
find_path(LibTorch_NCCL_INCLUDE_DIR nccl.h NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
          HINTS "${LibTorch_LIBRARY_DIR}/../../nvidia/nccl/include" "${LibTorch_INCLUDE_DIR}"
                ${CUDAToolkit_INCLUDE_DIRS})
if(NOT TESSERA_NCCL)
  return()
elseif(NOT LibTorch_NCCL_INCLUDE_DIR)
  message(NOTICE "tessera: found no nccl.h, so GPUs will exchange through host memory. For NCCL, "
                 "pass -DLibTorch_NCCL_INCLUDE_DIR=<the folder with LibTorch's version of it>.")
  return()
endif()
add_library(LibTorch::nccl INTERFACE IMPORTED GLOBAL)
target_compile_definitions(LibTorch::nccl INTERFACE USE_C10D_NCCL)
target_include_directories(LibTorch::nccl INTERFACE "${LibTorch_NCCL_INCLUDE_DIR}")
target_link_libraries(LibTorch::nccl INTERFACE "${LibTorch_CUDA_LIBRARY}" LibTorch::c10_cuda)
set(TESSERA_HAVE_NCCL ON)
