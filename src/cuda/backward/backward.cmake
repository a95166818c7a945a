# CUDA's backward pass. The main kernels are compiled once for each dtype.
target_sources(foveal_objects PRIVATE
  src/cuda/backward/bias_sum.cpp
  src/cuda/backward/dealing.cpp
  src/cuda/backward/pipeline.cpp
  src/cuda/backward/routes.cpp)
target_sources(foveal_cuda PRIVATE
  src/cuda/backward/row_terms.cu
  src/cuda/backward/sm80/bias.cu
  src/cuda/backward/sm80/coarse_rows.cu
  src/cuda/backward/staging.cu
  src/cuda/backward/tile_map.cu
  src/cuda/backward/zeros.cu)

foreach(dtype bf16 f16 f32)
  foveal_add_kernels(foveal_sm80_backward_${dtype} SOURCES src/cuda/backward/sm80/kernels.cu
    DEFINITIONS FOVEAL_DTYPE=${dtype})
endforeach()

if(90 IN_LIST foveal_architectures)
  target_sources(foveal_objects PRIVATE src/cuda/backward/sm90/launch.cpp)
  foreach(dtype bf16 f16)
    foveal_add_kernels(foveal_sm90_backward_${dtype}
      SOURCES
        src/cuda/backward/sm90/bias.cu
        src/cuda/backward/sm90/one_pass.cu
        src/cuda/backward/sm90/wide.cu
      ARCHITECTURES 90a-real DEFINITIONS FOVEAL_DTYPE=${dtype})
  endforeach()
endif()
