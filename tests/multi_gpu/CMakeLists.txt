tessera_target(count_gpus PROGRAM SOURCES count_gpus.cpp LINK LibTorch::all)
tessera_rank_test(multi_gpu_test PCH torch SOURCES *_test.cpp LINK engine_harness)

# One rank for each GPU.
add_test(NAME multi_gpu_test
         COMMAND sh -ec [[gpus=$("$0"); [ "$gpus" -gt 0 ] || exit 77; exec "$1" --ranks "$gpus"]]
                 $<TARGET_FILE:count_gpus> $<TARGET_FILE:multi_gpu_test>)
set_tests_properties(multi_gpu_test PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 RUN_SERIAL ON)
