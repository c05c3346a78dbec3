cmake_minimum_required(VERSION 3.19)
project(consumer CXX)

option(WITH_TORCH_PACKAGE "Also use libtorch's own CMake package" ON)
if(WITH_TORCH_PACKAGE)
  find_package(Torch REQUIRED)
endif()
find_package(reprise 0.1 REQUIRED)

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE reprise::reprise ${TORCH_LIBRARIES})
