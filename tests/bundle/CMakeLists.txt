tessera_target(bench_gpu_kernels PROGRAM PCH torch SOURCES bench_gpu_kernels.cpp
               LINK tessera_bench LibTorch::all)

find_package(Python3 3.10 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME bundle_test
           COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/bundle_test.py")
  set_tests_properties(bundle_test PROPERTIES TIMEOUT 120
                       ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/benchmarks/peers")
endif()

set(_list "${PROJECT_BINARY_DIR}/bundle_programs.txt")
if(NOT TESSERA_HAVE_CUDA)
  file(REMOVE "${_list}")
  return()
endif()

set(_programs count_gpus multi_gpu_test gpu_property_test kernels_test compute_test
              tessera_command bench_gpu_kernels peer_tessera)
add_custom_target(bundle_programs)
add_dependencies(bundle_programs ${_programs})
list(TRANSFORM _programs REPLACE ".+" "$<TARGET_FILE:\\0>\n")
list(JOIN _programs "" _lines)
file(GENERATE OUTPUT "${_list}" CONTENT "${_lines}")

if(TARGET cuda_mock)
  add_test(NAME mock_bundle
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/rehearse.sh" "${PROJECT_BINARY_DIR}"
                   "${LibTorch_LIBRARY_DIR}")
  set_tests_properties(mock_bundle PROPERTIES TIMEOUT 1200 SKIP_RETURN_CODE 77)
endif()
