# The Metal back end. Its kernels are compiled on the user's machine.
if(NOT EXISTS ${FOVEAL_METAL_CPP}/Metal/Metal.hpp)
  message(FATAL_ERROR "FOVEAL_METAL_CPP is '${FOVEAL_METAL_CPP}', expected the folder of metal-cpp")
endif()
include(source.cmake)

add_library(foveal_metal STATIC backend.cpp)
target_include_directories(foveal_metal PRIVATE .. ../../include ${foveal_metal_folder})
target_include_directories(foveal_metal SYSTEM PRIVATE ${FOVEAL_METAL_CPP})
target_compile_definitions(foveal_metal PRIVATE FOVEAL_BUILDING)
target_link_libraries(foveal_metal PRIVATE foveal_simt fmt::fmt)
if(APPLE)
  target_link_libraries(foveal_metal PRIVATE "-framework Foundation" "-framework Metal")
  target_link_libraries(foveal_objects PUBLIC foveal_metal)
  set_property(SOURCE ../backends.cpp TARGET_DIRECTORY foveal_objects APPEND PROPERTY
    COMPILE_DEFINITIONS FOVEAL_WITH_METAL)
else()
  # Elsewhere the tests and the linters only read it.
  set_target_properties(foveal_metal PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
