tessera_target(bench_nvme PROGRAM PCH torch SOURCES "${CMAKE_CURRENT_LIST_DIR}/bench_nvme.cpp"
               LINK tessera_models tessera_engine LibTorch::all)
