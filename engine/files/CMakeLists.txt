find_package(Boost REQUIRED CONFIG)
find_package(nlohmann_json 3.10 REQUIRED)

tessera_target(tessera_files LAYER SOURCES *.cpp LINK nlohmann_json::nlohmann_json)
target_link_libraries(tessera_files PRIVATE Boost::headers)
