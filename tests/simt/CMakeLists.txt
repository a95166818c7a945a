# The Metal and HIP kernels on a software model. The targets metal_tests and hip_tests build what the
# ctest labels metal and hip run.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(FOVEAL_CLANG clang++-22 REQUIRED)
add_custom_target(metal_tests DEPENDS foveal_model_tests foveal_model_selftest)
add_custom_target(hip_tests DEPENDS foveal_model_tests foveal_model_selftest)

add_library(foveal_model STATIC model.cpp gpu.cpp)
target_include_directories(foveal_model PUBLIC .. ${PROJECT_SOURCE_DIR}/src
  ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(foveal_model PRIVATE Boost::context ${CMAKE_DL_LIBS})

add_executable(foveal_model_selftest model_test.cpp)
target_link_libraries(foveal_model_selftest PRIVATE foveal_model GTest::gmock_main)
target_compile_options(foveal_model_selftest PRIVATE -O0)
add_test(NAME Model COMMAND foveal_model_selftest)
set_tests_properties(Model PROPERTIES LABELS "metal;hip")

# The conformance suite over the library's objects, with other back ends in its list. It is compiled
# as foveal_tests is, so that a compiler cache serves both.
add_library(foveal_dependencies INTERFACE)
target_link_libraries(foveal_dependencies INTERFACE foveal_objects)
file(GLOB suite CONFIGURE_DEPENDS ../conformance/*.cpp ../cache/*.cpp)
add_executable(foveal_model_tests ${suite} ../core/support.cpp backend.cpp routes_test.cpp
  "$<FILTER:$<TARGET_OBJECTS:foveal_objects>,EXCLUDE,/backends\\.cpp>")
target_include_directories(foveal_model_tests PRIVATE ..)
target_link_libraries(foveal_model_tests PRIVATE
  foveal_dependencies foveal_simt foveal_model GTest::gmock_main)
target_compile_options(foveal_model_tests PRIVATE -O0)
target_compile_definitions(foveal_model_tests PRIVATE FOVEAL_SANITIZE=0)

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

function(foveal_add_gpu name backend)
  foveal_add_module(${ARGV})
  foveal_add_model_test(${name}.prefill ${backend} ${name} "*/${backend}_prefill")
  foveal_add_model_test(${name}.others ${backend} ${name}
    "*/${backend}*:Dispatches.*:Planner.*-*_prefill")
endfunction()

foveal_add_gpu(apple metal apple_module.cpp)
# gfx1151 has the instructions of gfx1100.
foveal_add_gpu(gfx1100 hip amd_module.cpp __GFX11__)
foveal_add_gpu(gfx1201 hip amd_module.cpp __GFX12__)
foveal_add_gpu(gfx942 hip amd_module.cpp __gfx942__)
foveal_add_model_test(apple.traffic metal apple "Traffic.*")
foveal_add_model_test(apple.doctor metal apple "Doctor.*")
foveal_add_model_test(gfx1201.doctor hip gfx1201 "Doctor.*")
include(faults.cmake)

if(FOVEAL_METAL_CPP)
  set(generated ${PROJECT_BINARY_DIR}/metal)
  add_test(NAME Metal.Language COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_msl.py
    ${FOVEAL_CLANG} ${generated}/foveal.metal)

  foreach(header CoreFoundation/CoreFoundation.h IOSurface/IOSurfaceRef.h TargetConditionals.h
      dispatch/dispatch.h mach/mach.h objc/message.h objc/runtime.h)
    file(CONFIGURE OUTPUT sdk/${header} CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/apple_sdk.hpp\"\n")
  endforeach()
  set(on_linux -fblocks -isystem${CMAKE_CURRENT_BINARY_DIR}/sdk)
  target_compile_options(foveal_metal PRIVATE ${on_linux})
  add_test(NAME Metal.HostTypes COMMAND ${FOVEAL_CLANG} -std=c++20 -fsyntax-only -Wall -Wextra -Werror
    ${on_linux} -isystem${FOVEAL_METAL_CPP} -I${generated} -Isrc -Iinclude src/metal/backend.cpp
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(Metal.Language Metal.HostTypes PROPERTIES LABELS metal)
endif()

if(FOVEAL_HIP_ARCHITECTURES)
  foreach(architecture IN LISTS FOVEAL_HIP_ARCHITECTURES)
    add_test(NAME Hip.CodeObject.${architecture}
      COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_code_object.py llvm-objdump-22
        ${PROJECT_BINARY_DIR}/src/hip/${architecture}.hsaco)
    set_tests_properties(Hip.CodeObject.${architecture} PROPERTIES LABELS hip)
  endforeach()

  file(STRINGS ${FOVEAL_HIP_INCLUDE}/hip/hip_version.h major REGEX "define HIP_VERSION_MAJOR")
  string(REGEX MATCH "[0-9]+" major "${major}")
  add_library(amdhip64 SHARED hip_runtime.cpp)
  set_target_properties(amdhip64 PROPERTIES SOVERSION ${major})
  target_include_directories(amdhip64 SYSTEM PRIVATE ${FOVEAL_HIP_INCLUDE})
  target_compile_definitions(amdhip64 PRIVATE __HIP_PLATFORM_AMD__)
  target_link_libraries(amdhip64 PRIVATE foveal_model)

  add_library(hipblaslt SHARED ../decomposed/stand_in.cpp)
  target_include_directories(hipblaslt PRIVATE .. ../../include ../../src)
  if(major LESS 7)
    set_target_properties(hipblaslt PROPERTIES SOVERSION 0)
  else()
    set_target_properties(hipblaslt PROPERTIES SOVERSION 1)
  endif()

  add_executable(foveal_hip_tests hip_host_test.cpp ${suite} ../core/support.cpp)
  target_include_directories(foveal_hip_tests PRIVATE ..)
  target_link_libraries(foveal_hip_tests PRIVATE foveal_objects amdhip64 hipblaslt GTest::gmock_main)
  target_compile_options(foveal_hip_tests PRIVATE -O0)
  target_compile_definitions(foveal_hip_tests PRIVATE FOVEAL_SANITIZE=0)
  add_dependencies(hip_tests foveal_hip_tests)
  add_test(NAME Hip.Host COMMAND foveal_hip_tests --gtest_filter=HipHost.*)
  add_test(NAME Hip.Decomposed COMMAND foveal_hip_tests --gtest_filter=*/hip_decomposed-*65536*)
  set_tests_properties(Hip.Host Hip.Decomposed PROPERTIES LABELS hip
    ENVIRONMENT "FOVEAL_MODEL=$<TARGET_FILE:gfx1100>;FOVEAL_TEST_PATIENCE=600")
endif()
