find_package(nlohmann_json 3.10 REQUIRED)

tessera_target(tessera_files LAYER SOURCES *.cpp LINK nlohmann_json::nlohmann_json)
