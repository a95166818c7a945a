cmake_minimum_required(VERSION 3.22)
project(foveal_example LANGUAGES C)

find_package(foveal 0.1 REQUIRED)
add_executable(example main.c)
target_link_libraries(example PRIVATE foveal::foveal)
