tessera_test(monitor_test SOURCES *.cpp LINK tessera_monitor)

# `./dev test` installs the readers.
add_test(NAME other_readers
         COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/other_readers.sh" $<TARGET_FILE:tessera_command>)
set_tests_properties(other_readers PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 PROCESSORS 2)
