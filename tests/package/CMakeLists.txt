# from_git.sh compiles the library anew, so it is left to `./dev package --check-git`.
set(_scripts as_subdirectory)
if(TESSERA_INSTALL)
  list(APPEND _scripts from_archive)
endif()
foreach(script IN LISTS _scripts)
  add_test(NAME package_${script}
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/${script}.sh" "${PROJECT_BINARY_DIR}")
  set_tests_properties(package_${script} PROPERTIES TIMEOUT 900)
endforeach()

# With libtorch.so first, as a project that calls find_package(Torch) may name it.
tessera_target(package_probe PROGRAM SOURCES probe/probe.cpp
               LINK "${LibTorch_LIBRARY}" tessera::tessera)
add_test(NAME package_probe COMMAND package_probe)
set_tests_properties(package_probe PROPERTIES TIMEOUT 60)
