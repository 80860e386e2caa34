# A wheel lies in <prefix>/lib/python3.N/site-packages/torch.
get_filename_component(_prefix "${LibTorch_LIBRARY_DIR}/../../../../.." ABSOLUTE)
find_program(LibTorch_PYTHON python PATHS "${_prefix}/bin" NO_DEFAULT_PATH)
if(NOT LibTorch_PYTHON)
  message(STATUS "tessera: no tests of exported models, which take a LibTorch from a wheel")
  return()
endif()

set(_exports "${PROJECT_BINARY_DIR}/exports")
add_custom_command(OUTPUT "${_exports}/complete"
                   COMMAND "${LibTorch_PYTHON}" -B "${CMAKE_CURRENT_SOURCE_DIR}/make_exports.py"
                           "${_exports}"
                   DEPENDS make_exports.py oracle.py small_models.py
                           "${LibTorch_LIBRARY_DIR}/libc10.so" VERBATIM)
add_custom_target(exports DEPENDS "${_exports}/complete")

tessera_rank_test(exported_test RANKS 2 PCH torch SOURCES *.cpp LINK engine_harness tessera_files)
add_dependencies(exported_test exports)

add_test(NAME exported_command
         COMMAND "${LibTorch_PYTHON}" -B "${CMAKE_CURRENT_SOURCE_DIR}/command_test.py"
                 $<TARGET_FILE:tessera_command> "${_exports}")
set_tests_properties(exported_command PROPERTIES TIMEOUT 300 PROCESSORS 2)
