find_package(Boost REQUIRED CONFIG COMPONENTS program_options)
find_package(nlohmann_json REQUIRED)

# The sources of `tessera check` are compiled in, which keeps this program free of LibTorch.
tessera_test(config_test
             SOURCES *.cpp "${PROJECT_SOURCE_DIR}/integrations/command/check_command.cpp"
                     "${PROJECT_SOURCE_DIR}/integrations/command/options.cpp"
                     "${PROJECT_SOURCE_DIR}/offload/memory_report.cpp"
             LINK tessera_config Boost::program_options nlohmann_json::nlohmann_json)
target_compile_definitions(config_test PRIVATE TESSERA_DOCS="${PROJECT_SOURCE_DIR}/docs")
target_precompile_headers(config_test PRIVATE <gmock/gmock.h>)
# Optimising assertions costs more time than it saves.
target_compile_options(config_test PRIVATE -O0)

add_test(NAME check_exit_status
         COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/exit_status.sh" $<TARGET_FILE:tessera_command>)
set_tests_properties(check_exit_status PROPERTIES TIMEOUT 120)
