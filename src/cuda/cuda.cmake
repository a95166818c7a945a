# The CUDA back end. Included at the top level, where the language has to be enabled.
set(FOVEAL_CUDA_KERNELS all CACHE STRING
    "all, or sample: one instantiation of each kernel family, to check that it compiles")

# Machine code for each architecture, and PTX for the GPUs between and after them.
set(foveal_architectures ${FOVEAL_CUDA_ARCHITECTURES})
list(GET foveal_architectures 0 foveal_oldest)
list(GET foveal_architectures -1 foveal_newest)
list(TRANSFORM foveal_architectures APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES ${foveal_oldest}-virtual ${foveal_newest}-virtual)
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# CMake knows this flag only from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 12.8 REQUIRED)
target_link_libraries(foveal_objects PUBLIC CUDA::cudart_static)
target_compile_definitions(foveal_objects PUBLIC
  FOVEAL_WITH_CUDA
  FOVEAL_WITH_SM90=$<IN_LIST:90,${foveal_architectures}>
  FOVEAL_OLDEST_ARCHITECTURE=${foveal_oldest}
  FOVEAL_SAMPLE_KERNELS=$<STREQUAL:${FOVEAL_CUDA_KERNELS},sample>)

# Adds kernels as a library of their own, since an architecture list belongs to a target.
function(foveal_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;ARCHITECTURES;DEFINITIONS")
  add_library(${target} STATIC ${arg_SOURCES})
  target_include_directories(${target} PRIVATE include src)
  target_compile_definitions(${target} PRIVATE ${arg_DEFINITIONS}
    $<TARGET_PROPERTY:foveal_objects,INTERFACE_COMPILE_DEFINITIONS>)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(arg_ARCHITECTURES)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${arg_ARCHITECTURES}")
  endif()
  target_link_libraries(foveal_objects PUBLIC ${target})
endfunction()

# A kernel family is one source, compiled in parts that build in parallel.
if(FOVEAL_CUDA_KERNELS STREQUAL sample)
  set(foveal_sm80_parts 1)
  set(foveal_sm90_parts 1)
else()
  set(foveal_sm80_parts 6)
  set(foveal_sm90_parts 8)
endif()

target_sources(foveal_objects PRIVATE
  src/cuda/backend.cpp
  src/cuda/runtime/faults.cpp
  src/cuda/runtime/memory.cpp
  src/cuda/runtime/runtime.cpp
  src/cuda/schedule/tile_stats.cpp
  src/cuda/schedule/cost_model.cpp
  src/cuda/schedule/schedule.cpp
  src/cuda/decomposed/cublaslt.cpp)
foveal_add_kernels(foveal_cuda SOURCES
  src/cuda/schedule/balance.cu
  src/cuda/ops/append.cu
  src/cuda/schedule/block_lists.cu
  src/cuda/schedule/block_mask_lists.cu
  src/cuda/schedule/faint_keys.cu
  src/cuda/schedule/shared_prefixes.cu
  src/cuda/ops/block_mask.cu
  src/cuda/ops/cache.cu
  src/cuda/epilogue/combine.cu
  src/cuda/ops/merge.cu
  src/cuda/ops/qkv_bias.cu
  src/cuda/ops/sum.cu
  src/cuda/sm80/gather.cu
  src/cuda/sm80/batched.cu
  src/cuda/timer.cu
  src/cuda/decomposed/platform.cu)
target_link_libraries(foveal_cuda PRIVATE foveal_decomposed)

target_sources(foveal_objects PRIVATE
  src/cuda/sm80/batched_route.cpp
  src/cuda/sm80/layout.cpp
  src/cuda/sm80/routes.cpp
  src/cuda/sm80/configs.cpp)
target_compile_definitions(foveal_objects PUBLIC FOVEAL_SM80_PARTS=${foveal_sm80_parts})
foreach(part RANGE 1 ${foveal_sm80_parts})
  foveal_add_kernels(foveal_sm80_${part} SOURCES src/cuda/sm80/kernels.cu
    DEFINITIONS FOVEAL_PART=${part}-1)
endforeach()

if(90 IN_LIST foveal_architectures OR 100 IN_LIST foveal_architectures)
  target_sources(foveal_objects PRIVATE src/cuda/tma/arguments.cpp src/cuda/tma/wide_rules.cpp)
endif()

if(90 IN_LIST foveal_architectures)
  target_sources(foveal_objects PRIVATE src/cuda/sm90/routes.cpp src/cuda/sm90/wide/route.cpp
    src/cuda/sm90/stream/plan.cpp src/cuda/sm90/stream/route.cpp src/cuda/sm90/copy/route.cpp)
  foveal_add_kernels(foveal_sm90_wide SOURCES src/cuda/sm90/wide/kernel.cu ARCHITECTURES 90a-real)
  foveal_add_kernels(foveal_sm90_stream SOURCES src/cuda/sm90/stream/kernel.cu
    src/cuda/sm90/copy/kernel.cu ARCHITECTURES 90a-real)
  target_compile_definitions(foveal_objects PUBLIC FOVEAL_SM90_PARTS=${foveal_sm90_parts})
  foreach(part RANGE 1 ${foveal_sm90_parts})
    foveal_add_kernels(foveal_sm90_${part} SOURCES src/cuda/sm90/kernels.cu
      ARCHITECTURES 90a-real DEFINITIONS FOVEAL_PART=${part}-1)
  endforeach()
endif()

include(src/cuda/backward/backward.cmake)

set_property(SOURCE src/cuda/backend.cpp src/cuda/runtime/runtime.cpp APPEND
  PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_SM100=$<IN_LIST:100,${foveal_architectures}>)
if(100 IN_LIST foveal_architectures)
  target_sources(foveal_objects PRIVATE src/cuda/sm100/routes.cpp)
  # From CUDA 12.9 on, one machine code serves the B200 and the B300.
  set(foveal_sm100_target 100a)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
    set(foveal_sm100_target 100f)
    set_property(SOURCE src/cuda/sm100/routes.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_SM100_FAMILY)
  endif()
  foreach(shape RANGE 2)
    foveal_add_kernels(foveal_sm100_${shape} SOURCES src/cuda/sm100/kernels.cu
      ARCHITECTURES ${foveal_sm100_target}-real DEFINITIONS FOVEAL_PART=${shape} FOVEAL_HAS_FP4_CONVERSION)
  endforeach()
endif()
