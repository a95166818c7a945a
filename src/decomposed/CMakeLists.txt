# All of the route that needs no GPU's compiler. A back end adds its platform, as cuda.cu does.
target_sources(foveal_objects PRIVATE
  blocking.cpp
  hipblaslt.cpp
  multiplier.cpp
  pipeline.cpp
  platform.cpp)
target_link_libraries(foveal_objects PUBLIC ${CMAKE_DL_LIBS})
