tessera_test(rendezvous_test PCH torch SOURCES *.cpp LINK tessera_engine tessera_test_support)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  tessera_target(example_mpi_subset PROGRAM PCH torch
                 SOURCES "${PROJECT_SOURCE_DIR}/integrations/examples/mpi/subset.cpp"
                 LINK tessera::tessera ${MPI_CXX_LIBRARIES})
  # Not MPI::MPI_CXX, whose -pthread would rule out the precompiled header.
  target_include_directories(example_mpi_subset SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(example_mpi_subset PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()

# A wheel lies in <prefix>/lib/python3.N/site-packages/torch.
find_program(LibTorch_TORCHRUN torchrun HINTS "${LibTorch_LIBRARY_DIR}/../../../../../bin")

foreach(case TwoHosts TwoContainers Traffic Torchrun Mpirun MpiApplication)
  add_test(NAME clusters_${case}
           COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/launchers.py"
                   $<TARGET_FILE_DIR:tessera_command> "${LibTorch_TORCHRUN}" ${case})
  set_tests_properties(clusters_${case} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 PROCESSORS 2)
endforeach()

# Open MPI has no frame pointers and unloads its modules, so only whole stacks tell its leaks apart.
set(_leaks "suppressions='${PROJECT_SOURCE_DIR}/tests/leaks.supp'")
set_property(TEST clusters_MpiApplication PROPERTY ENVIRONMENT
             "LSAN_OPTIONS=${_leaks} fast_unwind_on_malloc=0 malloc_context_size=40")
