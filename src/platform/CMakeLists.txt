target_sources(foveal_objects PRIVATE
  arm.cpp
  cpus.cpp
  environment.cpp
  files.cpp
  fork.cpp
  shared_library.cpp
  x86.cpp)
target_link_libraries(foveal_objects PUBLIC ${CMAKE_DL_LIBS})

# For a library whose threads or objects outlive its caller's handle.
function(foveal_stay_loaded target)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  else()
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/stay_loaded.cpp)
  endif()
endfunction()

# Never linked on Linux. With this the linters know how it is compiled.
add_library(foveal_stay_loaded OBJECT EXCLUDE_FROM_ALL stay_loaded.cpp)
