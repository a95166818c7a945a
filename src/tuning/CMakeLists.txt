target_sources(foveal_objects PRIVATE
  race.cpp
  store.cpp
  winners.cpp)
