find_package(nlohmann_json REQUIRED)

add_subdirectory(config)
add_subdirectory(files)
add_subdirectory(monitor)
tessera_target(tessera_modules LAYER PCH torch SOURCES modules/*.cpp LINK tessera_intercept)
tessera_target(tessera_engine LAYER PCH torch SOURCES *.cpp optim/*.cpp checkpoint/*.cpp
               LINK tessera_config tessera_files tessera_modules tessera_monitor tessera_zero
                    nlohmann_json::nlohmann_json)
