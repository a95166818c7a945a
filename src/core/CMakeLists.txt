target_sources(foveal_objects PRIVATE
  append.cpp
  argument.cpp
  attention.cpp
  convert.cpp
  devices.cpp
  faults.cpp
  files.cpp
  footprint.cpp
  merge.cpp
  passes.cpp
  planner.cpp
  settings.cpp
  staging.cpp
  step.cpp
  stopwatch.cpp
  tensor.cpp
  validate.cpp
  validate_outputs.cpp)
target_compile_definitions(foveal_objects PRIVATE FOVEAL_VERSION="${PROJECT_VERSION}")
