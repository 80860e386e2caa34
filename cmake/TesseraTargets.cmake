# Compiler settings, and the functions that declare tessera's own targets.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
elseif(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  # A parent project that names no build type does not mean to train with unoptimised kernels.
  add_compile_options("$<$<CONFIG:>:-O2;-DNDEBUG>")
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

find_program(TESSERA_CCACHE ccache)
if(TESSERA_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros
      "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${TESSERA_CCACHE}")
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold TESSERA_HAVE_MOLD)
if(TESSERA_HAVE_MOLD)
  add_link_options($<$<LINK_LANGUAGE:CXX>:-fuse-ld=mold>)
endif()

set(_warnings -Wall -Wextra -Wshadow $<$<BOOL:${TESSERA_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${_warnings}>")
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")

# A precompiled header that other targets share.
function(tessera_precompile name header)
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/${name}.cpp" CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/${name}.cpp")
  target_link_libraries(${name} PRIVATE LibTorch::cpu)
  target_precompile_headers(${name} PRIVATE "${header}")
endfunction()

# tessera_target(<name> LAYER|LIBRARY|PROGRAM [PCH core|torch] SOURCES <globs> [LINK <targets>])
#
# A LAYER is a static library that also becomes part of libtessera. The `core` header has tensors
# and streams; `torch` has all of torch/torch.h.
function(tessera_target name kind)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "PCH" "SOURCES;LINK")
  file(GLOB sources CONFIGURE_DEPENDS ${arg_SOURCES})
  if(kind STREQUAL "PROGRAM")
    add_executable(${name} ${sources})
    # A precompiled header needs the same flags everywhere, so -fPIC instead of -fPIE.
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${name} PRIVATE -fPIC)
  else()
    add_library(${name} STATIC ${sources})
  endif()
  if(NOT PROJECT_IS_TOP_LEVEL AND NOT TESSERA_BUILD_TESTS AND NOT TESSERA_INSTALL)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  if(kind STREQUAL "LAYER")
    set_property(GLOBAL APPEND PROPERTY TESSERA_LAYERS ${name})
  endif()
  target_link_libraries(${name} PUBLIC ${arg_LINK})
  if(arg_PCH)
    target_link_libraries(${name} PUBLIC LibTorch::cpu)
    target_precompile_headers(${name} REUSE_FROM tessera_${arg_PCH}_pch)
    # Even precompiled, LibTorch's headers cost ten seconds in each translation unit.
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
    # gcc takes the sources of a unity file for headers.
    target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
endfunction()
