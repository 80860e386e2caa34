# A project that needs none of LibTorch's headers, and so builds in a moment.
cmake_minimum_required(VERSION 3.22)
project(probe CXX)

if(CHECKOUT)
  add_subdirectory("${CHECKOUT}" tessera)
else()
  find_package(tessera REQUIRED)
  find_package(tessera REQUIRED)  # As another part of a project would.
endif()
enable_testing()

add_executable(probe probe.cpp)
target_link_libraries(probe PRIVATE tessera::tessera)
