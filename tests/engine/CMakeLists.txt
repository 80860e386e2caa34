find_package(nlohmann_json REQUIRED)

# These tests use the library as users do, through its exported surface alone.
tessera_target(engine_harness LIBRARY PCH torch SOURCES harness/*.cpp
               LINK tessera::tessera tessera_test_support GTest::gmock)

tessera_rank_test(training_test RANKS 1 2 3 PCH torch SOURCES training/*.cpp LINK engine_harness)
tessera_rank_test(ownership_test RANKS 1 2 3 PCH torch SOURCES ownership/*.cpp LINK engine_harness)
tessera_rank_test(stage3_test RANKS 1 2 3 PCH torch SOURCES stage3/*.cpp
                  LINK engine_harness tessera_files nlohmann_json::nlohmann_json)
tessera_test(failure_test PCH torch SOURCES failure/*.cpp LINK engine_harness tessera_launch)

tessera_rank_test(checkpoint_test RANKS 1 2 3 PCH torch SOURCES checkpoint/*.cpp
                  LINK engine_harness tessera_checkpoint_files)
target_compile_definitions(checkpoint_test
                           PRIVATE TESSERA_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/checkpoint/fixtures")
tessera_test(resume_test PCH torch SOURCES resume/*.cpp LINK engine_harness)

tessera_test(property_test PCH torch SOURCES property/*.cpp LINK engine_harness)

tessera_rank_test(reporting_test RANKS 1 2 PCH torch SOURCES reporting/*.cpp
                  LINK engine_harness tessera_monitor)
