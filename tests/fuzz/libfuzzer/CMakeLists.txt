# A project of its own, for clang and without LibTorch. ../run.sh builds it.
cmake_minimum_required(VERSION 3.22)
project(tessera_fuzzers LANGUAGES CXX)

find_package(Boost REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED)

get_filename_component(root "${PROJECT_SOURCE_DIR}/../../.." ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
include_directories("${root}" "${root}/include")
link_libraries(Boost::headers nlohmann_json::nlohmann_json)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                    -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

set(parsers engine/config/*.cpp engine/files/*.cpp kernels/rules.cpp
            engine/checkpoint/folder.cpp engine/checkpoint/format.cpp
            engine/checkpoint/claims.cpp engine/checkpoint/lineage.cpp engine/checkpoint/manifest.cpp
            engine/checkpoint/publishing.cpp engine/checkpoint/shard_files.cpp
            integrations/data/packing.cpp integrations/data/token_file.cpp
            integrations/models/model_config.cpp
            integrations/models/rope_keys.cpp integrations/models/specs.cpp
            integrations/exported/program/*.cpp
            tests/config/invariants.cpp tests/fuzz/support.cpp)
list(TRANSFORM parsers PREPEND "${root}/")
file(GLOB sources CONFIGURE_DEPENDS ${parsers})
add_library(parsers STATIC ${sources})

foreach(name config safetensors manifest tokens model exported)
  add_executable(${name} ../${name}_target.cpp ../entry.cpp)
  target_compile_definitions(${name} PRIVATE TESSERA_FUZZ_TARGET=${name}_target)
  target_link_libraries(${name} PRIVATE parsers)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY bin)
endforeach()
