cmake_minimum_required(VERSION 3.22)
project(my_trainer CXX)

include(FetchContent)
FetchContent_Declare(tessera GIT_REPOSITORY "${URL}" GIT_TAG "${COMMIT}")
FetchContent_MakeAvailable(tessera)

add_executable(my_trainer main.cpp)
target_link_libraries(my_trainer PRIVATE tessera::tessera)
