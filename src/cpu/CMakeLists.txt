# Each of these compiles kernels for one instruction set, and is empty on other CPUs.
set(kernels isa/avx512.cpp isa/avx2.cpp isa/baseline.cpp
  backward/avx512.cpp backward/avx2.cpp backward/baseline.cpp)
target_sources(foveal_objects PRIVATE
  ${kernels}
  backend.cpp
  block_mask.cpp
  backward/job.cpp
  backward/outputs.cpp
  backward/route.cpp
  cancellation.cpp
  cost.cpp
  isa.cpp
  launch.cpp
  mask_map.cpp
  routes.cpp
  schedule.cpp
  sum.cpp
  tables.cpp
  task_feed.cpp
  thread_pool.cpp
  unfused_scores.cpp
  workspace.cpp)
target_link_libraries(foveal_objects PUBLIC hwy::hwy Threads::Threads)
# A row's bits must not depend on which copy of an inlined function the compiler chose to fuse.
set_source_files_properties(${kernels} TARGET_DIRECTORY foveal_objects
  PROPERTIES COMPILE_OPTIONS ${foveal_gnu_option}-ffp-contract=off)
