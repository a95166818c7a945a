target_sources(foveal_objects PRIVATE
  race.cpp
  results.cpp
  store.cpp
  tune.cpp
  winners.cpp)
