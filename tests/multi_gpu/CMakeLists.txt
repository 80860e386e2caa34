tessera_target(count_gpus PROGRAM SOURCES count_gpus.cpp LINK LibTorch::all)
tessera_rank_test(multi_gpu_test PCH torch SOURCES *_test.cpp LINK engine_harness)

# One rank for each GPU.
add_test(NAME multi_gpu_test
         COMMAND sh -ec [[gpus=$("$0"); [ "$gpus" -gt 0 ] || exit 77; exec "$1" --ranks "$gpus"]]
                 $<TARGET_FILE:count_gpus> $<TARGET_FILE:multi_gpu_test>)
set_tests_properties(multi_gpu_test PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 RUN_SERIAL ON)

# The same comparisons, and the planted faults that they must notice, at a small size.
add_test(NAME large_parity_simulated
         COMMAND multi_gpu_test --gtest_filter=-*OddShapes*:*Memory*)
set_tests_properties(large_parity_simulated PROPERTIES TIMEOUT 300
                     ENVIRONMENT TESSERA_REHEARSAL=simulated)
