# Finds LibTorch (a wheel, a zip or conda's; CPU or CUDA) without its own CMake package, which
# refuses a CUDA build on a machine that has no CUDA toolkit.
#
# Takes LibTorch_ROOT if given, and otherwise the first of: the one that find_package(Torch) has
# found, those in LibTorch_HINTS, one in CMAKE_PREFIX_PATH or the system, and python3's. Defines
#   LibTorch::cpu   libtorch_cpu and libc10, with the headers
#   LibTorch::all   the same with every backend of that build, such as CUDA

# Makes the next search start afresh.
function(libtorch_forget)
  foreach(name CPU_LIBRARY C10_LIBRARY LIBRARY INCLUDE_DIR CUDA_LIBRARY C10_CUDA_LIBRARY)
    unset(LibTorch_${name} CACHE)
  endforeach()
endfunction()

# A link item for libraries that a program must load even if the linker sees no use of them.
function(libtorch_always_linked result)
  list(JOIN ARGN "\" \"" libraries)
  set(${result} "-Wl,--push-state,--no-as-needed \"${libraries}\" -Wl,--pop-state" PARENT_SCOPE)
endfunction()

# The folders in which a CUDA build has its runtime, relative to its lib/: those of a zip or conda,
# and of the wheels for CUDA 13 and 12.
set(LibTorch_CUDART_FOLDERS . ../../nvidia/cu13/lib ../../nvidia/cuda_runtime/lib)

# The path of the shared CUDA runtime of version `major` that LibTorch brings, or else nothing.
function(libtorch_find_cudart result major)
  file(REAL_PATH "${LibTorch_LIBRARY_DIR}" libraries)
  set(${result} "" PARENT_SCOPE)
  foreach(folder IN LISTS LibTorch_CUDART_FOLDERS)
    get_filename_component(path "${libraries}/${folder}/libcudart.so.${major}" ABSOLUTE)
    if(EXISTS "${path}")
      set(${result} "${path}" PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Two LibTorches in one program would mix the headers of one with the code of the other.
function(libtorch_refuse_a_second)
  if(NOT EXISTS "${TORCH_LIBRARY}" OR NOT LibTorch_LIBRARY)
    return()
  endif()
  file(REAL_PATH "${TORCH_LIBRARY}" theirs)
  file(REAL_PATH "${LibTorch_LIBRARY}" ours)
  if(NOT theirs STREQUAL ours)
    message(FATAL_ERROR "find_package(Torch) has found ${theirs}, but tessera uses ${ours}. "
                        "Point LibTorch_ROOT and Torch_DIR at the same LibTorch.")
  endif()
endfunction()

set(_libtorch_root "${LibTorch_ROOT}")
if(NOT _libtorch_root)
  set(_libtorch_root "$ENV{LibTorch_ROOT}")
endif()
if(NOT _libtorch_root AND TORCH_LIBRARY)
  get_filename_component(_libtorch_root "${TORCH_LIBRARY}" DIRECTORY)
endif()
if(DEFINED LibTorch_LAST_ROOT)
  if(NOT _libtorch_root STREQUAL LibTorch_LAST_ROOT OR NOT EXISTS "${LibTorch_CPU_LIBRARY}")
    libtorch_forget()
  endif()
endif()
set(LibTorch_LAST_ROOT "${_libtorch_root}" CACHE INTERNAL "")

set(_libtorch_suffixes lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}" ../../lib)
if(_libtorch_root)
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_root}
               PATH_SUFFIXES ${_libtorch_suffixes} NO_DEFAULT_PATH)
  set(_libtorch_trouble "There is none in ${_libtorch_root}. ")
else()
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${LibTorch_HINTS} NO_DEFAULT_PATH)
  find_library(LibTorch_CPU_LIBRARY torch_cpu PATH_SUFFIXES ${_libtorch_suffixes})
  if(NOT LibTorch_CPU_LIBRARY)
    execute_process(
      COMMAND python3 -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE _libtorch_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS "${_libtorch_wheel}/lib")
  endif()
endif()
if(LibTorch_CPU_LIBRARY OR NOT _libtorch_root)
  set(_libtorch_trouble "")
endif()

get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_CPU_LIBRARY}" DIRECTORY)
find_library(LibTorch_C10_LIBRARY c10 HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_library(LibTorch_LIBRARY torch HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS "${LibTorch_LIBRARY_DIR}/../include"
          NO_DEFAULT_PATH)
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h)

unset(LibTorch_VERSION)
foreach(_libtorch_header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
  if(NOT LibTorch_VERSION AND EXISTS "${LibTorch_INCLUDE_DIR}/${_libtorch_header}")
    file(READ "${LibTorch_INCLUDE_DIR}/${_libtorch_header}" _libtorch_text)
    if(_libtorch_text MATCHES "VERSION_MAJOR ([0-9]+).*VERSION_MINOR ([0-9]+).*VERSION_PATCH ([0-9]+)")
      set(LibTorch_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3}")
    endif()
  endif()
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
    "${_libtorch_trouble}Pass -DLibTorch_ROOT=<the folder with LibTorch's lib/ and include/>.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE "${LibTorch_INCLUDE_DIR}"
                             "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}")
  # conda's needs the C++ library beside it, which may be newer than the compiler's.
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libstdc++.so.6")
    target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_LIBRARY_DIR}/libstdc++.so.6")
  endif()

  # Backends register themselves as they load, so the linker sees no use of them.
  add_library(LibTorch::all INTERFACE IMPORTED GLOBAL)
  libtorch_always_linked(_libtorch_backends "${LibTorch_LIBRARY}")
  target_link_libraries(LibTorch::all INTERFACE LibTorch::cpu "${_libtorch_backends}")

  cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL libtorch_refuse_a_second)
endif()
