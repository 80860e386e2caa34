set(names memory checkpoint nvme tensors overlap loss control)
if(TARGET cuda_mock)
  list(APPEND names mock_offload)
endif()
foreach(name IN LISTS names)
  tessera_target(bench_${name} PROGRAM PCH torch SOURCES bench_${name}.cpp
                 LINK tessera_bench tessera_launch LibTorch::all)
endforeach()
if(TARGET cuda_mock)
  add_dependencies(bench_mock_offload cuda_mock)
endif()
tessera_target(timed_export PROGRAM PCH torch SOURCES exported/timed_export.cpp
               LINK tessera_exported tessera_bench tessera_launch LibTorch::all)
find_package(nlohmann_json REQUIRED)
tessera_target(train_compact PROGRAM PCH torch SOURCES compact/train_compact.cpp
               LINK tessera::tessera nlohmann_json::nlohmann_json)
add_subdirectory(peers)
