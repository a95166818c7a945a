cmake_minimum_required(VERSION 3.22)
project(foveal_example LANGUAGES CXX)

find_package(foveal 0.1 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE foveal::foveal)
