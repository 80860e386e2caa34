# libfuzzer/ builds the same targets as fuzzers.
tessera_test(fuzz_test SOURCES *.cpp ../config/invariants.cpp
             LINK tessera_checkpoint_files tessera_model_files tessera_exported_program)
target_compile_definitions(fuzz_test PRIVATE TESSERA_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/seeds"
                                             TESSERA_FUZZ_TARGET=config_target)
