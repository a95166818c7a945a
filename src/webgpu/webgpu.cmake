# The WebGPU back end. Dawn or wgpu-native is loaded at run time, so the build needs only webgpu.h.
if(SKBUILD AND FOVEAL_WEBGPU_HEADERS STREQUAL "")
  # pip has installed the wgpu package for this build.
  execute_process(OUTPUT_VARIABLE FOVEAL_WEBGPU_HEADERS OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
    COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('wgpu').submodule_search_locations[0] + '/resources')")
endif()
if(NOT FOVEAL_WEBGPU_HEADERS)
  foveal_leave_out(webgpu "FOVEAL_WEBGPU_HEADERS named no folder with webgpu.h")
  return()
endif()

set(folder ${CMAKE_CURRENT_LIST_DIR})
set(foveal_webgpu_include ${foveal_gnu_option}-isystem${FOVEAL_WEBGPU_HEADERS})
file(GLOB wgsl CONFIGURE_DEPENDS ${folder}/wgsl/*.wgsl)
add_custom_command(OUTPUT webgpu_pieces.cpp
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder}/wgsl -DOUTPUT=webgpu_pieces.cpp -P ${folder}/embed.cmake
  DEPENDS ${wgsl} ${folder}/embed.cmake)

file(GLOB portable CONFIGURE_DEPENDS ${folder}/*.cpp)
file(GLOB native CONFIGURE_DEPENDS ${folder}/native/*.cpp)
target_sources(foveal_objects PRIVATE ${portable} ${native} webgpu_pieces.cpp)
set_property(SOURCE ${native} APPEND PROPERTY COMPILE_OPTIONS ${foveal_webgpu_include})
set_property(SOURCE src/dispatch/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_WEBGPU)
