find_package(Boost REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED)

add_subdirectory(config)
add_subdirectory(files)
add_subdirectory(monitor)
tessera_target(tessera_modules LAYER PCH torch SOURCES deferred/*.cpp recompute/*.cpp
               LINK tessera_intercept)

# What lays out, checks and clears a checkpoint's files needs no LibTorch.
set(_plain checkpoint/claims.cpp checkpoint/folder.cpp checkpoint/format.cpp checkpoint/lineage.cpp
           checkpoint/manifest.cpp checkpoint/publishing.cpp checkpoint/shard_files.cpp)
tessera_target(tessera_checkpoint_files LAYER SOURCES ${_plain} LINK tessera_files)

file(GLOB _checkpoint CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" checkpoint/*.cpp)
list(REMOVE_ITEM _checkpoint ${_plain})
tessera_target(tessera_engine LAYER PCH torch
               SOURCES *.cpp world/*.cpp ${_checkpoint} model/*.cpp optim/*.cpp step/*.cpp setup/*.cpp
               LINK tessera_checkpoint_files tessera_config tessera_modules tessera_monitor tessera_zero
                    nlohmann_json::nlohmann_json)
target_link_libraries(tessera_engine PRIVATE Boost::headers)
