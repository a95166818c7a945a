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

# gfx1151 has the instructions of gfx1100.
foveal_add_gpu(gfx1100 hip amd_module.cpp __GFX11__ 0 3)
foveal_add_gpu(gfx1201 hip amd_module.cpp __GFX12__ 1 3)
foveal_add_gpu(gfx942 hip amd_module.cpp __gfx942__ 2 3)
foveal_add_model_test(Hip.Host hip gfx1100 "HipHost.*")
foveal_add_model_test(Hip.Decomposed hip gfx1100 "*/hip_decomposed-*65536*")
foveal_add_python_test(Hip.Python hip gfx1201 check_python.py hip)
foveal_add_python_test(Hip.Tensors hip gfx1201 check_rocm_tensors.py $<TARGET_FILE:amdhip64>)
foveal_plant_faults(hip hip/matrix.hpp "\\(row & 7\\) << 1 \\| \\(row >> 3 & 1\\)" "(row & 15)")

foreach(architecture IN LISTS FOVEAL_HIP_ARCHITECTURES)
  add_test(NAME Hip.CodeObject.${architecture}
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_code_object.py
      ${PROJECT_BINARY_DIR}/src/hip/${architecture}.hsaco)
  set_tests_properties(Hip.CodeObject.${architecture} PROPERTIES LABELS hip)
endforeach()
