target_sources(foveal_objects PRIVATE
  describe.cpp
  hints.cpp
  tally.cpp
  trace.cpp)
