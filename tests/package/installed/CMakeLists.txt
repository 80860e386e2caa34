cmake_minimum_required(VERSION 3.22)
project(my_trainer CXX)

find_package(tessera 0.1 REQUIRED)

add_executable(my_trainer main.cpp)
target_link_libraries(my_trainer PRIVATE tessera::tessera)
