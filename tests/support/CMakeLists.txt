file(GLOB _support CONFIGURE_DEPENDS *.cpp)
list(FILTER _support EXCLUDE REGEX "(_test|/ranks_main)\\.cpp$")
tessera_target(tessera_test_support LIBRARY PCH torch SOURCES ${_support}
               LINK tessera_files GTest::gtest)

tessera_target(tessera_ranks_main LIBRARY PCH torch SOURCES ranks_main.cpp
               LINK tessera_test_support tessera_launch GTest::gmock)

# tessera_rank_test(<name> RANKS <counts> <arguments of tessera_target>): a GoogleTest program
# whose tests run on every rank, as one launch <name>_<count> for each count.
function(tessera_rank_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PCH" "RANKS;SOURCES;LINK")
  if(arg_PCH)
    set(pch PCH ${arg_PCH})
  endif()
  tessera_target(${name} PROGRAM ${pch} SOURCES ${arg_SOURCES} LINK ${arg_LINK} tessera_ranks_main)
  tessera_hide_gpus(${name})
  foreach(count IN LISTS arg_RANKS)
    add_test(NAME ${name}_${count} COMMAND ${name} --ranks ${count})
    set_tests_properties(${name}_${count} PROPERTIES TIMEOUT 900 PROCESSORS ${count})
  endforeach()
endfunction()

tessera_test(support_test PCH torch SOURCES simulated_*_test.cpp ranks_scenario_test.cpp
             LINK tessera_test_support)
tessera_rank_test(ranks_test RANKS 1 3 PCH torch SOURCES ranks_test.cpp)

set(_failing ranks_test --ranks 2 --gtest_also_run_disabled_tests --gtest_filter=*FailOn*)
add_test(NAME ranks_test_fails_with_a_rank COMMAND ${_failing})
set_tests_properties(ranks_test_fails_with_a_rank PROPERTIES WILL_FAIL ON TIMEOUT 120)
add_test(NAME ranks_test_names_the_failing_rank COMMAND ${_failing})
set_tests_properties(ranks_test_names_the_failing_rank
                     PROPERTIES PASS_REGULAR_EXPRESSION "rank 1 +\\] Ranks.DISABLED_FailOn" TIMEOUT 120)
