target_sources(foveal_objects PRIVATE
  accuracy.cpp
  backward.cpp
  case.cpp
  doctor.cpp
  draw.cpp
  judge.cpp
  memory.cpp
  placement.cpp
  sample.cpp
  trial.cpp
  values.cpp)
