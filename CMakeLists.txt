cmake_minimum_required(VERSION 3.22)
project(tessera VERSION 0.1.0 LANGUAGES CXX)

option(TESSERA_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TESSERA_INSTALL "Take part in cmake --install" ${PROJECT_IS_TOP_LEVEL})
option(TESSERA_WERROR "Treat compiler warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(TesseraTargets)
find_package(LibTorch 2.10 REQUIRED)
find_package(Threads REQUIRED)
include(TesseraCuda)

tessera_precompile(tessera_core_pch "${PROJECT_SOURCE_DIR}/cmake/core_pch.h")
tessera_precompile(tessera_torch_pch <torch/torch.h>)

# Each layer depends only on those before it.
add_subdirectory(kernels)
add_subdirectory(offload)
add_subdirectory(zero)
add_subdirectory(engine)
add_subdirectory(integrations)
if(TESSERA_HAVE_CUDA)
  target_link_libraries(tessera_offload PRIVATE tessera_cuda LibTorch::c10_cuda)
endif()

# What users link: the public headers, and a library that exports nothing else.
get_property(_layers GLOBAL PROPERTY TESSERA_LAYERS)
list(TRANSFORM _layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE _objects)
add_library(tessera SHARED ${_objects})
add_library(tessera::tessera ALIAS tessera)
target_include_directories(tessera PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_compile_features(tessera PUBLIC cxx_std_20)
target_link_libraries(tessera PUBLIC LibTorch::all PRIVATE ${_layers})
# Releases are compatible in source only, so each minor one has its own SONAME.
set_target_properties(tessera PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_executable(tessera::command ALIAS tessera_command)

if(TESSERA_INSTALL)
  include(TesseraInstall)
endif()

if(TESSERA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
