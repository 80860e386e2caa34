file(GLOB _support CONFIGURE_DEPENDS *.cpp)
list(FILTER _support EXCLUDE REGEX "(_test|/ranks_main)\\.cpp$")
tessera_target(tessera_test_support LIBRARY PCH torch SOURCES ${_support} LINK GTest::gtest)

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
  foreach(count IN LISTS arg_RANKS)
    add_test(NAME ${name}_${count} COMMAND ${name} --ranks ${count})
    set_tests_properties(${name}_${count} PROPERTIES TIMEOUT 900 PROCESSORS ${count})
  endforeach()
endfunction()
