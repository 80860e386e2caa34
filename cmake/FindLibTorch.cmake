# Finds LibTorch (a wheel, a zip or conda's; CPU or CUDA) without its own CMake package, which
# refuses a CUDA build on a machine that has no CUDA toolkit.
#
# Looks in LibTorch_ROOT, then in CMAKE_PREFIX_PATH, then asks python3 for its torch. Defines
#   LibTorch::cpu   libtorch_cpu and libc10, with the headers
#   LibTorch::all   the same with every backend of that build, such as CUDA

find_library(LibTorch_CPU_LIBRARY torch_cpu PATH_SUFFIXES lib ../../lib)
if(NOT LibTorch_CPU_LIBRARY)
  execute_process(
    COMMAND python3 -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE _libtorch_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS "${_libtorch_wheel}/lib")
endif()

get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_CPU_LIBRARY}" DIRECTORY)
find_library(LibTorch_C10_LIBRARY c10 HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_library(LibTorch_LIBRARY torch HINTS "${LibTorch_LIBRARY_DIR}" NO_DEFAULT_PATH)
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS "${LibTorch_LIBRARY_DIR}/../include")

foreach(_header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
  if(NOT LibTorch_VERSION AND EXISTS "${LibTorch_INCLUDE_DIR}/${_header}")
    file(READ "${LibTorch_INCLUDE_DIR}/${_header}" _text)
    if(_text MATCHES "TORCH_VERSION_MAJOR ([0-9]+).*TORCH_VERSION_MINOR ([0-9]+)\n")
      set(LibTorch_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
    endif()
  endif()
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
    "Pass -DLibTorch_ROOT=<the folder with LibTorch's lib/ and include/>, or run ./dev build.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE "${LibTorch_INCLUDE_DIR}"
                             "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::cpu INTERFACE "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}")

  # Backends register themselves as they load, so the linker sees no use of them.
  add_library(LibTorch::all INTERFACE IMPORTED GLOBAL)
  target_link_libraries(LibTorch::all INTERFACE LibTorch::cpu
                        "-Wl,--push-state,--no-as-needed,${LibTorch_LIBRARY},--pop-state")
endif()
