find_package(nlohmann_json REQUIRED)

# These tests use the library as users do, through its exported surface alone.
tessera_target(engine_harness LIBRARY PCH torch SOURCES harness/*.cpp
               LINK tessera::tessera tessera_test_support GTest::gmock)

tessera_rank_test(training_test RANKS 1 2 3 PCH torch SOURCES training/*.cpp
                  LINK engine_harness nlohmann_json::nlohmann_json)
tessera_rank_test(ownership_test RANKS 1 2 3 PCH torch SOURCES ownership/*.cpp LINK engine_harness)
tessera_rank_test(stage3_test RANKS 1 2 3 PCH torch SOURCES stage3/*.cpp
                  LINK engine_harness tessera_files nlohmann_json::nlohmann_json)
tessera_rank_test(hybrid_test RANKS 4 6 PCH torch SOURCES hybrid/*.cpp LINK engine_harness)
tessera_test(failure_test PCH torch SOURCES failure/*.cpp LINK engine_harness tessera_launch)

tessera_rank_test(checkpoint_test RANKS 1 2 3 PCH torch SOURCES checkpoint/*.cpp
                  LINK engine_harness tessera_checkpoint_files)
target_compile_definitions(checkpoint_test
                           PRIVATE TESSERA_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/checkpoint/fixtures")
tessera_test(resume_test PCH torch SOURCES resume/*.cpp LINK engine_harness)

tessera_target(drawn_runs LIBRARY PCH torch LINK engine_harness
               SOURCES property/draw*.cpp property/runs.cpp property/training.cpp)
foreach(name property_test gpu_property_test)
  tessera_test(${name} PCH torch SOURCES property/${name}.cpp LINK drawn_runs)
endforeach()

tessera_rank_test(reporting_test RANKS 1 2 PCH torch SOURCES reporting/*.cpp
                  LINK engine_harness tessera_monitor)

# The mock's NCCL moves no values, so the code that drives NCCL also runs on Gloo's collectives.
add_test(NAME c10d_training_test COMMAND training_test --ranks 3
         --gtest_filter=Parity.*:World.*:Disagreement.With*-*Simulated*:*AnyBucket*)
add_test(NAME c10d_stage3_test COMMAND stage3_test --ranks 2 --gtest_filter=SyncBatchNorm.*)
add_test(NAME c10d_hybrid_test COMMAND hybrid_test --ranks 4 --gtest_filter=*AnySize:SecondaryShards.Match*)
add_test(NAME c10d_property_test COMMAND property_test --gtest_filter=*EndAsPlain*)
set_tests_properties(c10d_training_test c10d_stage3_test c10d_hybrid_test c10d_property_test
                     PROPERTIES ENVIRONMENT TESSERA_CPU_BACKEND=gloo TIMEOUT 900 PROCESSORS 2)
