# All of the route that needs no GPU's compiler. A back end links it and adds its platform, as
# cuda/decomposed/ does.
add_library(foveal_decomposed STATIC EXCLUDE_FROM_ALL
  blocking.cpp
  hipblaslt.cpp
  multiplier.cpp
  pipeline.cpp
  platform.cpp)
target_include_directories(foveal_decomposed PRIVATE ../../include ..)
target_compile_definitions(foveal_decomposed PRIVATE FOVEAL_BUILDING)
target_link_libraries(foveal_decomposed PRIVATE fmt::fmt ${CMAKE_DL_LIBS})
