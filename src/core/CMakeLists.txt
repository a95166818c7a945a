target_sources(foveal_objects PRIVATE
  append_slots.cpp
  argument.cpp
  buffer.cpp
  faults.cpp
  features.cpp
  footprint.cpp
  output_pass.cpp
  overlap_search.cpp
  settings.cpp
  step.cpp
  timer.cpp
  tensor.cpp
  validate.cpp
  validate_backward.cpp
  validate_block_mask.cpp
  validate_outputs.cpp
  value_range.cpp)
target_compile_definitions(foveal_objects PRIVATE FOVEAL_VERSION="${PROJECT_VERSION}")
