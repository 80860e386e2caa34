# What `cmake --install` lays out. Its parts find each other by relative paths, so it can be moved.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(_cmake_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tessera")
set(_generated "${PROJECT_BINARY_DIR}/install")
# lib/tessera holds the link `libtorch` that tessera-use-libtorch makes, and an archive's libraries.
file(RELATIVE_PATH TESSERA_BIN_TO_PRIVATE "${CMAKE_INSTALL_FULL_BINDIR}"
     "${CMAKE_INSTALL_FULL_LIBDIR}/tessera")

function(tessera_search_at_run_time target private_dir)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${private_dir}/libtorch"
               "${LibTorch_LIBRARY_DIR}" "$ORIGIN/${private_dir}")
  if(TESSERA_SHARED_CUDART)
    list(TRANSFORM LibTorch_CUDART_FOLDERS PREPEND "$ORIGIN/${private_dir}/libtorch/"
         OUTPUT_VARIABLE folders)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${folders})
  endif()
  # In the build tree too, or CMake pads the path with empty entries: the working directory.
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                                             BUILD_WITH_INSTALL_RPATH ON)
endfunction()
tessera_search_at_run_time(tessera tessera)
tessera_search_at_run_time(tessera_command "${TESSERA_BIN_TO_PRIVATE}")

set_target_properties(tessera_command PROPERTIES EXPORT_NAME command)
install(TARGETS tessera tessera_command EXPORT tessera
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/tessera TYPE INCLUDE)

set(TESSERA_TORCH_LIBRARIES torch torch_cpu c10)
set(TESSERA_NEEDS "LibTorch ${LibTorch_VERSION}")
if(TESSERA_HAVE_CUDA)
  list(APPEND TESSERA_TORCH_LIBRARIES torch_cuda c10_cuda)
  set(TESSERA_NEEDS "a CUDA build of LibTorch ${LibTorch_VERSION}")
endif()
if(TESSERA_SHARED_CUDART)
  set(TESSERA_CUDART_MAJOR ${CUDAToolkit_VERSION_MAJOR})
endif()
list(JOIN TESSERA_TORCH_LIBRARIES " " TESSERA_TORCH_LIBRARIES)

install(EXPORT tessera NAMESPACE tessera:: FILE tesseraTargets.cmake DESTINATION "${_cmake_dir}")
configure_file(cmake/tesseraConfig.cmake.in "${_generated}/tesseraConfig.cmake" @ONLY)
write_basic_package_version_file("${_generated}/tesseraConfigVersion.cmake"
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${_generated}/tesseraConfig.cmake" "${_generated}/tesseraConfigVersion.cmake"
              cmake/FindLibTorch.cmake DESTINATION "${_cmake_dir}")

configure_file(cmake/use_libtorch.sh.in "${_generated}/tessera-use-libtorch" @ONLY)
install(PROGRAMS "${_generated}/tessera-use-libtorch" TYPE BIN)

install(DIRECTORY tools/tessera_tokens DESTINATION "${CMAKE_INSTALL_DATADIR}/tessera/python"
        FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)
install(FILES tools/make_tokens.py DESTINATION "${CMAKE_INSTALL_DATADIR}/tessera/python")
file(RELATIVE_PATH TESSERA_BIN_TO_PYTHON "${CMAKE_INSTALL_FULL_BINDIR}"
     "${CMAKE_INSTALL_FULL_DATADIR}/tessera/python")
file(CONFIGURE OUTPUT "${_generated}/tessera-make-tokens" @ONLY CONTENT [[
#!/usr/bin/env python3
"""Runs the make_tokens.py of this installation."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parent / "@TESSERA_BIN_TO_PYTHON@"))
from make_tokens import main

sys.exit(main())
]])
install(PROGRAMS "${_generated}/tessera-make-tokens" TYPE BIN)
install(PROGRAMS tools/export_model.py TYPE BIN RENAME tessera-export-model)

set(_doc_dir "${CMAKE_INSTALL_DATAROOTDIR}/doc/tessera")
install(FILES docs/config.schema.json DESTINATION "${CMAKE_INSTALL_DATADIR}/tessera")
install(FILES README.md DESTINATION "${_doc_dir}")
install(DIRECTORY docs DESTINATION "${_doc_dir}")
install(DIRECTORY integrations/examples DESTINATION "${_doc_dir}/integrations")

# For tools/package.sh.
set(TESSERA_ARCHIVE
    "tessera-${PROJECT_VERSION}-libtorch-${LibTorch_VERSION}-cpu-${CMAKE_SYSTEM_PROCESSOR}")
if(TESSERA_HAVE_CUDA)
  string(REPLACE "-cpu-" "-cuda${CUDAToolkit_VERSION_MAJOR}-" TESSERA_ARCHIVE "${TESSERA_ARCHIVE}")
endif()
file(CONFIGURE OUTPUT "${_generated}/archive_name" CONTENT "${TESSERA_ARCHIVE}\n")
configure_file(cmake/archive_readme.txt.in "${_generated}/README.txt" @ONLY)
