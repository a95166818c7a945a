target_sources(foveal_objects PRIVATE
  append.cpp
  attention.cpp
  backends.cpp
  backward.cpp
  block_mask.cpp
  convert.cpp
  devices.cpp
  doctor_records.cpp
  host_prefixes.cpp
  kept_plans.cpp
  merge.cpp
  move.cpp
  planner.cpp
  results.cpp
  staging.cpp
  tune.cpp)
