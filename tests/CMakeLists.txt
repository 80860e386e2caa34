find_package(GTest REQUIRED)
find_package(benchmark REQUIRED)

# Optimising assertions costs more time than it saves. The precompiled headers rule out -O0.
# At this level gcc sees uninitialised values in LibTorch's optionals, where there are none.
add_compile_options(-Og $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# The sanitizers' costliest checks are for the product; in assertions they only slow the compiler.
add_compile_options("$<$<CONFIG:Sanitize>:-fno-sanitize-address-use-after-scope>"
                    "$<$<CONFIG:Sanitize>:-fno-sanitize=null,alignment,pointer-overflow,object-size>")

# For a test program, unless its folder or name says that it may use GPUs.
function(tessera_hide_gpus name)
  file(RELATIVE_PATH path "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}/${name}")
  if(NOT path MATCHES "gpu|mock|kernels|bundle")
    target_link_libraries(${name} PRIVATE no_gpus)
  endif()
endfunction()

# tessera_test(<name> <arguments of tessera_target>): a one-process GoogleTest program.
function(tessera_test name)
  tessera_target(${name} PROGRAM ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  tessera_hide_gpus(${name})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

foreach(folder support kernels host config files modules zero engine models exported monitor
               integrations tune clusters package cuda_mock multi_gpu fuzz docs layers)
  add_subdirectory(${folder})
endforeach()

option(TESSERA_BUILD_BENCHMARKS "With the tests, build the benchmarks that train" ON)
if(TESSERA_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
  add_subdirectory(bundle)
endif()
add_subdirectory(no_gpus)
