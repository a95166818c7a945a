target_sources(foveal_objects PRIVATE
  cpus.cpp
  files.cpp
  fork.cpp)
target_link_libraries(foveal_objects PUBLIC ${CMAKE_DL_LIBS})
