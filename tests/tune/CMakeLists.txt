tessera_target(pretend_trainer PROGRAM SOURCES pretend_trainer.cpp LINK tessera_monitor)

tessera_test(tune_test SOURCES *_test.cpp "${PROJECT_SOURCE_DIR}/tests/integrations/command.cpp"
             LINK tessera_tune)
target_compile_definitions(tune_test PRIVATE TESSERA_COMMAND="$<TARGET_FILE:tessera_command>"
                                             PRETEND_TRAINER="$<TARGET_FILE:pretend_trainer>")
add_dependencies(tune_test tessera_command pretend_trainer)
