tessera_test(model_files_test
             SOURCES files/*.cpp "${PROJECT_SOURCE_DIR}/integrations/command/train/text_file.cpp"
             LINK tessera_model_files tessera_host)
tessera_rank_test(models_test RANKS 1 2 PCH torch
                  SOURCES *.cpp "${PROJECT_SOURCE_DIR}/integrations/models/head_loss.cpp"
                  LINK engine_harness tessera_files)

add_test(NAME token_modes COMMAND python3 -B "${CMAKE_CURRENT_SOURCE_DIR}/token_modes_test.py")
set_tests_properties(token_modes PROPERTIES TIMEOUT 60)

# For ./dev models.
tessera_target(print_logits PROGRAM PCH core SOURCES programs/print_logits.cpp LINK tessera::tessera)
set_target_properties(print_logits PROPERTIES EXCLUDE_FROM_ALL ON)
