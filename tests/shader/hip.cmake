# The tests of the label hip.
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
target_sources(foveal_model_tests PRIVATE hip_host_test.cpp)
target_link_libraries(foveal_model_tests PRIVATE amdhip64 hipblaslt)

function(foveal_add_amd_gpu name generation shard)
  foveal_add_gpu(${name} hip amd_module.cpp
    "__${name}__;__GFX${generation}__;FOVEAL_GPU=\"${name}\"" ${shard} 3)
endfunction()

# gfx1151 has the instructions of gfx1100.
foveal_add_amd_gpu(gfx1100 11 0)
foveal_add_amd_gpu(gfx1201 12 1)
foveal_add_amd_gpu(gfx942 9 2)
foreach(name gfx90a gfx950)
  if(name IN_LIST FOVEAL_HIP_ARCHITECTURES)
    foveal_add_amd_gpu(${name} 9 0)
  endif()
endforeach()
foveal_add_model_test(Hip.Host hip gfx1100 "HipHost.*")
foveal_add_model_test(Hip.Decomposed hip gfx1100 "*/hip_decomposed-*65536*")
foveal_add_python_test(Hip.Python hip gfx1201 check_python.py hip)
foveal_add_python_test(Hip.Tensors hip gfx1201 check_rocm_tensors.py $<TARGET_FILE:amdhip64>)
add_test(NAME Hip.Loading COMMAND Python::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/check_rocm_loading.py $<TARGET_SONAME_FILE:amdhip64>)
set_tests_properties(Hip.Loading PROPERTIES LABELS hip
  ENVIRONMENT "FOVEAL_MODEL=$<TARGET_FILE:gfx1100>;PYTHONPATH=${package}/..")
foveal_plant_faults(hip hip/matrix.hpp "\\(row & 7\\) << 1 \\| \\(row >> 3 & 1\\)" "(row & 15)")

foreach(architecture IN LISTS FOVEAL_HIP_ARCHITECTURES)
  add_test(NAME Hip.CodeObject.${architecture}
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_code_object.py
      ${PROJECT_BINARY_DIR}/src/hip/${architecture}.hsaco)
  set_tests_properties(Hip.CodeObject.${architecture} PROPERTIES LABELS hip)
endforeach()
