cmake_minimum_required(VERSION 3.22)
project(foveal VERSION 0.1.0 DESCRIPTION "Exact, fused attention for inference" LANGUAGES C CXX)

set(FOVEAL_CUDA_ARCHITECTURES "" CACHE STRING
    "CUDA architectures to build, such as 80;90. Empty leaves CUDA out.")
option(FOVEAL_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT MSVC)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>")
endif()

include(cmake/dependencies.cmake)

# The whole library with its internals in reach. Each folder adds its sources; the tests link it.
add_library(foveal_objects OBJECT src/backends.cpp src/reference/reference.cpp)
target_include_directories(foveal_objects PUBLIC include src)
target_compile_definitions(foveal_objects PUBLIC FOVEAL_BUILDING)
target_link_libraries(foveal_objects PUBLIC fmt::fmt)
add_subdirectory(src/core)
add_subdirectory(src/cpu)
if(FOVEAL_CUDA_ARCHITECTURES)
  include(src/cuda/cuda.cmake)
endif()

add_library(foveal SHARED)
add_library(foveal::foveal ALIAS foveal)
target_link_libraries(foveal PRIVATE foveal_objects)
target_compile_features(foveal INTERFACE cxx_std_20)
target_include_directories(foveal INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

if(FOVEAL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
