# One program holds every cpp block of the manual. Its main is that of getting-started.md.
file(GLOB _pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md"
     "${PROJECT_SOURCE_DIR}/docs/*.md")
set(_blocks "${CMAKE_CURRENT_BINARY_DIR}/blocks.cpp")
add_custom_command(OUTPUT "${_blocks}"
                   COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/extract.py" "${_blocks}"
                   DEPENDS extract.py manual.py ${_pages} VERBATIM)
tessera_target(docs_program PROGRAM PCH torch SOURCES prelude.h LINK tessera::tessera)
target_sources(docs_program PRIVATE "${_blocks}")
set_target_properties(docs_program PROPERTIES UNITY_BUILD OFF)

add_test(NAME docs_pages
         COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/pages_test.py"
                 $<TARGET_FILE:tessera_command>)
add_test(NAME docs_getting_started
         COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/getting_started_test.py"
                 $<TARGET_FILE:tessera_command> $<TARGET_FILE:docs_program>)
set_tests_properties(docs_pages PROPERTIES TIMEOUT 300)
set_tests_properties(docs_getting_started PROPERTIES TIMEOUT 300 PROCESSORS 2)
