# The Blackwell kernels without a Blackwell. docs/backends/cuda-blackwell.md describes each check.
if(NOT 90 IN_LIST foveal_architectures)
  message(FATAL_ERROR "FOVEAL_SM100_TESTS needs 90 in FOVEAL_CUDA_ARCHITECTURES, for the model")
endif()
set(library ${PROJECT_SOURCE_DIR}/src)

# The label `layouts` needs no GPU.
set(FOVEAL_CUTLASS_INCLUDE "" CACHE PATH "The folder that holds CUTLASS's cute/")
if(FOVEAL_CUTLASS_INCLUDE)
  add_executable(foveal_sm100_layouts cute_layouts.cpp)
  target_include_directories(foveal_sm100_layouts PRIVATE ${PROJECT_SOURCE_DIR}/include ${library})
  target_include_directories(foveal_sm100_layouts SYSTEM PRIVATE ${FOVEAL_CUTLASS_INCLUDE}
    ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_TARGET_DIR}/include/cccl)
  target_compile_options(foveal_sm100_layouts PRIVATE -O0)
  target_link_libraries(foveal_sm100_layouts PRIVATE GTest::gtest_main)
  gtest_discover_tests(foveal_sm100_layouts DISCOVERY_MODE PRE_TEST PROPERTIES LABELS layouts)
endif()

# The kernel in one shape, under the model. Headers in the further folders replace the library's.
function(foveal_add_modelled_kernel target type shape is_sample)
  add_library(${target} ${type} kernels.cu)
  target_include_directories(${target} PRIVATE ${ARGN} model ${PROJECT_SOURCE_DIR}/include ${library})
  target_compile_definitions(${target} PRIVATE
    FOVEAL_PART=${shape} FOVEAL_SAMPLE_KERNELS=${is_sample} FOVEAL_HAS_FP4_CONVERSION)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90a-real)
endfunction()

# The conformance suite, and the library with the routes that it lists on a Blackwell.
add_library(foveal_requirements INTERFACE)
target_link_libraries(foveal_requirements INTERFACE foveal_objects)
file(GLOB suite CONFIGURE_DEPENDS ../conformance/*.cpp ../cuda/streams.cpp)
add_library(foveal_sm100_suite OBJECT ${suite} trust.cpp
  ${library}/cuda/backend.cpp ${library}/cuda/sm100/routes.cpp)
set_source_files_properties(${library}/cuda/backend.cpp PROPERTIES
  COMPILE_OPTIONS "-UFOVEAL_WITH_SM90;-DFOVEAL_WITH_SM90=0;-DFOVEAL_WITH_SM100=1")
target_include_directories(foveal_sm100_suite PRIVATE ..)
target_compile_definitions(foveal_sm100_suite PRIVATE FOVEAL_SANITIZE=0)
target_compile_options(foveal_sm100_suite PRIVATE -O0)
foreach(shape RANGE 2)
  foveal_add_modelled_kernel(foveal_sm100_model_${shape} STATIC ${shape} 0)
  target_link_libraries(foveal_sm100_suite PUBLIC foveal_sm100_model_${shape})
endforeach()
target_link_libraries(foveal_sm100_suite PUBLIC foveal_requirements GTest::gmock_main)

function(foveal_add_modelled_suite target)
  add_executable(${target}
    "$<FILTER:$<TARGET_OBJECTS:foveal_objects>,EXCLUDE,/cuda/(backend|sm100/routes)\\.cpp>")
  target_link_libraries(${target} PRIVATE ${ARGN} foveal_sm100_suite)
endfunction()

# The label `model` needs a Hopper GPU, on which parallel tests take turns.
set(on_hopper LABELS model ENVIRONMENT FOVEAL_TEST_PATIENCE=120)
foveal_add_modelled_suite(foveal_sm100_tests)
gtest_discover_tests(foveal_sm100_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_FILTER "*/cuda_sm100_*:*BatchInvariantBits/cuda:*ServeEveryValidCall/cuda:Sm100*"
  NO_PRETTY_VALUES PROPERTIES ${on_hopper})
include(faults.cmake)
