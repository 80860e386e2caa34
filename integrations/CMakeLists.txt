find_package(Boost REQUIRED CONFIG COMPONENTS program_options)
find_package(nlohmann_json REQUIRED)

tessera_target(tessera_launch LIBRARY SOURCES launch/*.cpp LINK tessera_host)
add_subdirectory(models)
add_subdirectory(exported)
tessera_target(tessera_trainer LAYER PCH torch SOURCES trainer/*.cpp
               LINK tessera_engine Boost::program_options)
tessera_target(tessera_tune LIBRARY SOURCES tune/*.cpp LINK tessera_launch tessera_monitor)
tessera_target(tessera_training LIBRARY PCH torch SOURCES command/train/*.cpp
               LINK tessera_exported tessera_models tessera_trainer)
tessera_target(tessera_bench LIBRARY PCH torch SOURCES command/bench/*.cpp
               LINK tessera_models tessera_engine nlohmann_json::nlohmann_json)

# The command links the layers themselves, since `check` needs more than the public surface.
tessera_target(tessera_command PROGRAM SOURCES command/*.cpp
               LINK tessera_launch tessera_training LibTorch::all Boost::program_options)
target_link_libraries(tessera_command PRIVATE tessera_bench tessera_tune)
set_target_properties(tessera_command PROPERTIES OUTPUT_NAME tessera)
target_compile_definitions(tessera_command PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")

if(TESSERA_BUILD_TESTS)
  file(GLOB _examples CONFIGURE_DEPENDS examples/*.cpp)
  foreach(_source IN LISTS _examples)
    get_filename_component(_name "${_source}" NAME_WE)
    tessera_target(example_${_name} PROGRAM PCH torch SOURCES examples/${_name}.cpp
                   LINK tessera::tessera)
    set_property(GLOBAL APPEND PROPERTY TESSERA_EXAMPLES example_${_name})
  endforeach()
  target_link_libraries(example_trainer PRIVATE Boost::program_options)
endif()
