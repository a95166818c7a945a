# The Metal back end. Its kernels are compiled on the user's machine.
if(NOT EXISTS ${FOVEAL_METAL_CPP}/Metal/Metal.hpp)
  message(FATAL_ERROR "FOVEAL_METAL_CPP is '${FOVEAL_METAL_CPP}', expected the folder of metal-cpp")
endif()
include(source.cmake)

add_library(foveal_metal STATIC EXCLUDE_FROM_ALL backend.cpp)
add_library(foveal_metal_driver STATIC EXCLUDE_FROM_ALL driver.cpp)
foreach(target foveal_metal foveal_metal_driver)
  target_include_directories(${target} PRIVATE .. ../../include)
  target_compile_definitions(${target} PRIVATE FOVEAL_BUILDING)
  target_link_libraries(${target} PRIVATE foveal_shader fmt::fmt)
endforeach()
target_include_directories(foveal_metal_driver PRIVATE ${foveal_metal_folder})
target_include_directories(foveal_metal_driver SYSTEM PRIVATE ${FOVEAL_METAL_CPP})

# Puts the back end into the library, over a target that implements driver.hpp.
function(foveal_add_metal driver)
  target_link_libraries(foveal_metal PRIVATE ${driver})
  target_link_libraries(foveal_objects PUBLIC foveal_metal)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/dispatch/backends.cpp TARGET_DIRECTORY foveal_objects
    APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_METAL)
endfunction()

if(APPLE)
  target_link_libraries(foveal_metal_driver PRIVATE "-framework Foundation" "-framework Metal")
  foveal_add_metal(foveal_metal_driver)
elseif(NOT FOVEAL_MODEL_TESTS)
  message(FATAL_ERROR "FOVEAL_METAL_CPP is set on ${CMAKE_SYSTEM_NAME}, expected it only on macOS")
endif()
