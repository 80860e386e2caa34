find_package(Boost REQUIRED CONFIG)

tessera_target(tessera_monitor LAYER SOURCES *.cpp LINK tessera_config tessera_files)
target_link_libraries(tessera_monitor PRIVATE Boost::headers)
