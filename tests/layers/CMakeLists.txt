add_test(NAME layers_includes COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/includes_test.py")
add_test(NAME layers_exports
         COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/exports_test.py" $<TARGET_FILE:tessera>
                 "${CMAKE_NM}" "${CMAKE_CXX_COMPILER}")
set_tests_properties(layers_includes layers_exports PROPERTIES TIMEOUT 120)
