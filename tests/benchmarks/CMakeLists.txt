foreach(name memory checkpoint nvme tensors)
  tessera_target(bench_${name} PROGRAM PCH torch SOURCES bench_${name}.cpp
                 LINK tessera_models tessera_engine tessera_launch LibTorch::all)
endforeach()
add_subdirectory(peers)
