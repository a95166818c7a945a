# The decomposed route on the host, against a stand-in for hipBLASLt, and the tuner.
add_library(foveal_hipblaslt_stand_in MODULE decomposed/stand_in.cpp)
target_include_directories(foveal_hipblaslt_stand_in PRIVATE . ../include ../src)

# Apart from the tests, so that the route's kernels are optimized.
add_library(foveal_host_platform OBJECT decomposed/host_platform.cpp)
target_include_directories(foveal_host_platform PRIVATE . ../include ../src)
target_compile_definitions(foveal_host_platform PRIVATE
  FOVEAL_STAND_IN="$<TARGET_FILE:foveal_hipblaslt_stand_in>")

target_sources(foveal_tests PRIVATE decomposed/route.cpp tuning/decisions.cpp tuning/format.cpp
  tuning/winners.cpp)
target_link_libraries(foveal_tests PRIVATE foveal_host_platform foveal_decomposed)
add_dependencies(foveal_tests foveal_hipblaslt_stand_in)
