# The WebGPU back end for browsers. Configure it with emcmake; site/ then holds all that a page needs.
cmake_minimum_required(VERSION 3.22)
project(foveal_web LANGUAGES CXX)
if(NOT EMSCRIPTEN)
  message(FATAL_ERROR "This needs Emscripten: configure it through emcmake")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
get_filename_component(root .. ABSOLUTE)
set(site ${PROJECT_BINARY_DIR}/site)
file(STRINGS ${root}/CMakeLists.txt version REGEX "^project")
string(REGEX MATCH "[0-9][0-9.]+" version "${version}")

# Only fmt's own folder of the host's headers may be seen.
find_path(FOVEAL_FMT_HEADERS fmt/format.h PATHS /usr/include /usr/local/include
  NO_CMAKE_FIND_ROOT_PATH REQUIRED)
file(COPY ${FOVEAL_FMT_HEADERS}/fmt DESTINATION include)

file(GLOB wgsl CONFIGURE_DEPENDS ${root}/src/webgpu/wgsl/*.wgsl)
add_custom_command(OUTPUT webgpu_pieces.cpp DEPENDS ${wgsl}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${root}/src/webgpu/wgsl -DOUTPUT=webgpu_pieces.cpp
    -P ${root}/src/webgpu/embed.cmake)

# Of the library, all that needs neither files nor a wait for the device.
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp ${root}/src/core/*.cpp
  ${root}/cmake/format.cpp ${root}/src/reference/*.cpp ${root}/src/webgpu/*.cpp)
function(add_sources folder)
  list(TRANSFORM ARGN REPLACE .+ ${root}/src/${folder}/\\0.cpp)
  set(sources ${sources} ${ARGN} PARENT_SCOPE)
endfunction()
add_sources(dispatch append attention backends block_mask convert devices host_prefixes move planner
  staging kept_plans)
add_sources(platform environment)
add_sources(verify case draw judge memory placement sample values)

add_executable(foveal_core ${sources} webgpu_pieces.cpp)
target_include_directories(foveal_core PRIVATE ${root}/include ${root}/src)
target_include_directories(foveal_core SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
target_compile_definitions(foveal_core PRIVATE FOVEAL_WITH_WEBGPU FOVEAL_VERSION="${version}")
target_compile_options(foveal_core PRIVATE -Oz -Wall -Wextra -fwasm-exceptions -sSUPPORT_LONGJMP=0)
target_precompile_headers(foveal_core PRIVATE <algorithm> <cmath> <functional> <map> <numeric>
  <fmt/ranges.h> <core/argument.hpp> <core/fail.hpp> <core/route.hpp>)
set_target_properties(foveal_core PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${site})
target_link_options(foveal_core PRIVATE -fwasm-exceptions -sSUPPORT_LONGJMP=0 -lembind -Wl,--strip-all
  -sEXPORT_ES6 -sENVIRONMENT=web,worker -sFILESYSTEM=0 -sDYNAMIC_EXECUTION=0 -sALLOW_MEMORY_GROWTH
  -sSTACK_SIZE=1MB -sEXPORTED_RUNTIME_METHODS=stackSave,stackRestore)

foreach(file driver.js foveal.d.ts foveal.js index.html page.js)
  configure_file(${file} ${site}/${file} COPYONLY)
endforeach()
# With this the site is a package for npm too.
configure_file(package.json.in ${site}/package.json @ONLY)
configure_file(${root}/docs/guide/browser.md ${site}/README.md COPYONLY)
