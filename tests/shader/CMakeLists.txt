# The Metal and HIP kernels on a software model. The targets metal_tests and hip_tests build what the
# ctest labels metal and hip run.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(FOVEAL_CLANG clang++-22 REQUIRED)
foreach(backend metal hip)
  add_custom_target(${backend}_tests DEPENDS foveal_model_tests foveal_model_selftest foveal_python)
endforeach()

add_library(foveal_model STATIC model.cpp gpu.cpp)
target_include_directories(foveal_model PUBLIC .. ${PROJECT_SOURCE_DIR}/src
  ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(foveal_model PRIVATE Boost::context ${CMAKE_DL_LIBS})

add_executable(foveal_model_selftest model_test.cpp)
target_link_libraries(foveal_model_selftest PRIVATE foveal_model GTest::gmock_main)
target_compile_options(foveal_model_selftest PRIVATE -O0)
add_test(NAME Model COMMAND foveal_model_selftest)
set_tests_properties(Model PROPERTIES LABELS "metal;hip")

# The conformance suite on the back ends as they ship, with the model in place of their drivers. It
# is compiled as foveal_tests is, so that a compiler cache serves both.
file(GLOB suite CONFIGURE_DEPENDS ../conformance/*.cpp ../cache/*.cpp)
add_executable(foveal_model_tests ${suite} ../core/support.cpp routes_test.cpp)
target_include_directories(foveal_model_tests PRIVATE ..)
target_link_libraries(foveal_model_tests PRIVATE foveal_objects foveal_model GTest::gmock_main)
target_compile_options(foveal_model_tests PRIVATE -O0)
target_compile_definitions(foveal_model_tests PRIVATE FOVEAL_SANITIZE=0)

# The Python package over this build's library, beside the one in the checkout.
set(package ${CMAKE_CURRENT_BINARY_DIR}/python/foveal)
set_target_properties(foveal_python foveal_onnxruntime foveal_onnxruntime_standard
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/foveal/*.py)
foreach(entry IN LISTS entries ITEMS ${PROJECT_SOURCE_DIR}/python/foveal/bench
    ${PROJECT_SOURCE_DIR}/python/foveal/cli)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

# foveal_add_module(NAME BACKEND SOURCE [DEFINITION...])
function(foveal_add_module name backend source)
  add_library(${name} MODULE ${source})
  target_link_libraries(${name} PRIVATE foveal_model)
  target_compile_definitions(${name} PRIVATE ${ARGN})
  # As for a GPU, but with the matrix products on all of this CPU's vectors.
  target_compile_options(${name} PRIVATE
    -O2 -march=native -ffp-contract=off -fno-strict-aliasing -fno-math-errno -Wno-attributes)
  set_target_properties(${name} PROPERTIES PREFIX "")
  add_dependencies(${backend}_tests ${name})
endfunction()

# foveal_add_model_test(NAME BACKEND MODULE FILTER [VARIABLE=VALUE...])
function(foveal_add_model_test name backend module filter)
  add_test(NAME ${name} COMMAND foveal_model_tests --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES LABELS ${backend} TIMEOUT 3000
    ENVIRONMENT "FOVEAL_MODEL=$<TARGET_FILE:${module}>;FOVEAL_TEST_PATIENCE=600;${ARGN}")
endfunction()

# foveal_add_gpu(NAME BACKEND SOURCE DEFINITION SHARD SHARDS). In a quick build the GPUs of a back
# end divide the tests among them.
function(foveal_add_gpu name backend source definition shard shards)
  foveal_add_module(${name} ${backend} ${source} ${definition})
  if(FOVEAL_QUICK_BUILD)
    set(environment GTEST_SHARD_INDEX=${shard} GTEST_TOTAL_SHARDS=${shards})
  endif()
  foveal_add_model_test(${name}.prefill ${backend} ${name} "*/${backend}_prefill-*65536*"
    ${environment})
  foveal_add_model_test(${name}.others ${backend} ${name}
    "*/${backend}*:Dispatches.*:Planner.*-*_prefill:*_decomposed:*65536*" ${environment})
endfunction()

# foveal_add_python_test(NAME BACKEND MODULE SCRIPT [ARGUMENT...])
function(foveal_add_python_test name backend module script)
  add_test(NAME ${name} COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set(settings FOVEAL_MODEL=$<TARGET_FILE:${module}> LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}
    PYTHONPATH=${package}/.. FOVEAL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
  set_tests_properties(${name} PROPERTIES LABELS ${backend} ENVIRONMENT "${settings}")
endfunction()

include(faults.cmake)
if(FOVEAL_METAL_CPP)
  include(metal.cmake)
endif()
if(FOVEAL_HIP_ARCHITECTURES)
  include(hip.cmake)
endif()
