# The HIP back end: a code object for each architecture, inside a library of plain C++.
add_library(foveal_hip STATIC backend.cpp decomposed.cpp fault_words.cpp memory.cpp runtime.cpp)
target_include_directories(foveal_hip PRIVATE .. ../../include ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(foveal_hip SYSTEM PRIVATE ${FOVEAL_HIP_INCLUDE})
target_compile_definitions(foveal_hip PRIVATE FOVEAL_BUILDING __HIP_PLATFORM_AMD__)
target_link_libraries(foveal_hip PRIVATE foveal_shader foveal_decomposed fmt::fmt ${CMAKE_DL_LIBS})
target_link_libraries(foveal_objects PUBLIC foveal_hip)
set_property(SOURCE ../dispatch/backends.cpp TARGET_DIRECTORY foveal_objects APPEND PROPERTY
  COMPILE_DEFINITIONS FOVEAL_WITH_HIP)

# Adds a file of kernels, named from the project's root, to every code object.
function(foveal_add_hip_kernels source)
  set_property(TARGET foveal_hip APPEND PROPERTY KERNELS "-include;${PROJECT_SOURCE_DIR}/${source}")
endfunction()
foveal_add_hip_kernels(src/hip/decomposed.hip)

set(listing "")
foreach(architecture IN LISTS FOVEAL_HIP_ARCHITECTURES)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${architecture}.hsaco)
  # No product is fused with a sum unless the source says so: bits must not depend on the inlining.
  # The source says what to unroll, and at -O3 a kernel for gfx942 reserves scratch memory.
  add_custom_command(OUTPUT ${object} DEPENDS kernels.hip DEPFILE ${object}.d
    COMMAND ${FOVEAL_HIP_COMPILER} -x hip -std=c++20 -O2 -Wall -Wextra
      --offload-arch=${architecture} --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib
      -mcode-object-version=5 -ffp-contract=off -fno-strict-aliasing
      -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
      "$<TARGET_PROPERTY:foveal_hip,KERNELS>"
      -Xclang -dependency-file -Xclang ${object}.d -Xclang -MT -Xclang ${object}
      -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.hip -o ${object}
    COMMAND_EXPAND_LISTS VERBATIM)
  set_property(SOURCE runtime.cpp APPEND PROPERTY OBJECT_DEPENDS ${object})
  string(APPEND listing "FOVEAL_CODE_OBJECT(${architecture}, \"${object}\")\n")
endforeach()
file(CONFIGURE OUTPUT code_objects.inc CONTENT "@listing@" @ONLY)
