find_package(nlohmann_json REQUIRED)

tessera_test(command_test SOURCES *.cpp LINK nlohmann_json::nlohmann_json)
target_compile_definitions(command_test PRIVATE TESSERA_COMMAND="$<TARGET_FILE:tessera_command>")
add_dependencies(command_test tessera_command)
set_property(SOURCE train_test.cpp PROPERTY COMPILE_DEFINITIONS
             SAVED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/saved_runs")

tessera_rank_test(trainer_test RANKS 1 2 3 PCH torch SOURCES trainer/*.cpp LINK engine_harness)

get_property(_examples GLOBAL PROPERTY TESSERA_EXAMPLES)
foreach(_example IN LISTS _examples)
  add_test(NAME ${_example} COMMAND tessera_command launch --ranks 2 -- $<TARGET_FILE:${_example}>)
  set_tests_properties(${_example} PROPERTIES TIMEOUT 300 PROCESSORS 2)
endforeach()
