# Each file under isa/ compiles the kernels for one instruction set, and is empty on other CPUs.
set(kernels isa/avx512.cpp isa/avx2.cpp isa/baseline.cpp)
target_sources(foveal_objects PRIVATE
  ${kernels}
  backend.cpp
  cancellation.cpp
  cost.cpp
  isa.cpp
  launch.cpp
  routes.cpp
  schedule.cpp
  sum.cpp
  task_feed.cpp
  thread_pool.cpp
  unfused_scores.cpp
  workspace.cpp)
target_link_libraries(foveal_objects PUBLIC hwy::hwy Threads::Threads)
if(NOT MSVC)
  # A row's bits must not depend on which copy of an inlined function the compiler chose to fuse.
  set_source_files_properties(${kernels} TARGET_DIRECTORY foveal_objects
    PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
endif()
