find_package(Boost REQUIRED CONFIG COMPONENTS program_options)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_compile_options(-O2)

tessera_target(peer_serve LIBRARY SOURCES serve.cpp LINK tessera_host nlohmann_json::nlohmann_json)
tessera_target(peer_tessera PROGRAM PCH torch SOURCES peer_tessera.cpp
               LINK peer_serve tessera_models tessera_engine LibTorch::all Boost::program_options)
tessera_target(peer_adamw PROGRAM SOURCES peer_adamw.cpp LINK peer_serve tessera_kernels)
target_compile_options(peer_adamw PRIVATE ${OpenMP_CXX_FLAGS})

find_package(Python3 3.10 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME peers_test COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/peers_test.py")
  set_tests_properties(peers_test PROPERTIES TIMEOUT 60)
endif()
