# Only tests with "gpu" or "mock" in their names see the machine's GPUs. This folder comes last,
# since it sets that for the tests of all others, as ctest reads them.

add_library(no_gpus OBJECT no_gpus.cpp)

function(list_tests folder result)
  get_directory_property(tests DIRECTORY "${folder}" TESTS)
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    list_tests("${child}" more)
    list(APPEND tests ${more})
  endforeach()
  set(${result} ${tests} PARENT_SCOPE)
endfunction()

list_tests("${PROJECT_SOURCE_DIR}/tests" _tests)
file(CONFIGURE OUTPUT hide.cmake @ONLY CONTENT [[
set(seeing "gpu|mock")
if("$ENV{LD_PRELOAD}" MATCHES "/libcuda\\.so\\.1")
  set(seeing "mock")  # It computes nothing, so the tests of values skip.
endif()
foreach(test @_tests@)
  if(NOT test MATCHES "${seeing}")
    set_tests_properties(${test} PROPERTIES ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=set:)
  endif()
endforeach()
]])
set_directory_properties(PROPERTIES TEST_INCLUDE_FILES "${CMAKE_CURRENT_BINARY_DIR}/hide.cmake")
