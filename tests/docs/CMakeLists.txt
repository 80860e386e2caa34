file(GLOB _pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md"
     "${PROJECT_SOURCE_DIR}/docs/*.md")

# docs_program(<name> <arguments of extract.py>)
function(docs_program name)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  add_custom_command(OUTPUT "${source}"
                     COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/extract.py" "${source}" ${ARGN}
                     DEPENDS extract.py manual.py ${_pages} VERBATIM)
  tessera_target(${name} PROGRAM PCH torch SOURCES prelude.h LINK tessera::tessera)
  target_sources(${name} PRIVATE "${source}")
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
endfunction()

docs_program(docs_program getting-started.md --fragments)
docs_program(docs_exported exported.md)

add_test(NAME docs_pages
         COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/pages_test.py"
                 $<TARGET_FILE:tessera_command>)
add_test(NAME docs_getting_started
         COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/getting_started_test.py"
                 $<TARGET_FILE:tessera_command> $<TARGET_FILE:docs_program>)
set_tests_properties(docs_pages PROPERTIES TIMEOUT 300)
set_tests_properties(docs_getting_started PROPERTIES TIMEOUT 300 PROCESSORS 2)

if(LibTorch_PYTHON)
  add_test(NAME docs_exported
           COMMAND "${LibTorch_PYTHON}" -B "${CMAKE_CURRENT_SOURCE_DIR}/exported_test.py"
                   $<TARGET_FILE:tessera_command> $<TARGET_FILE:docs_exported>)
  set_tests_properties(docs_exported PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 PROCESSORS 2)
endif()
