# Which back ends are built. Each is chosen by a variable, or else by what this machine has. One that
# the machine cannot build is left out with the reason, unless it was asked for: that is an error.
include(${CMAKE_CURRENT_LIST_DIR}/downloads.cmake)

function(foveal_leave_out backend)
  string(CONCAT reason ${ARGN})
  string(REGEX REPLACE "[ \t\r\n]+" " " reason "${reason}")
  set_property(GLOBAL PROPERTY foveal_without_${backend} "${reason}")
endfunction()

# Chooses a back end by FOVEAL_<name>_ARCHITECTURES, and sets that. `detect` gives those of the GPUs
# present, and `adapt` those that the toolkit can build for. Either may set `reason` instead.
macro(foveal_choose_architectures backend setting detect adapt)
  if(NOT DEFINED ${setting} AND DEFINED ENV{${setting}})
    set(${setting} "$ENV{${setting}}" CACHE STRING "The GPUs to build for. Empty leaves them out.")
  endif()
  set(reason "")
  if(DEFINED ${setting})
    set(is_asked_for ON)
    set(architectures ${${setting}})
  else()
    set(is_asked_for OFF)
    cmake_language(CALL ${detect})
  endif()
  if(architectures AND NOT reason)
    cmake_language(CALL ${adapt})
  endif()
  if(reason AND is_asked_for)
    message(FATAL_ERROR "${setting} is '${${setting}}', but ${reason}.")
  elseif(reason)
    foveal_leave_out(${backend} "${reason}")
    set(architectures "")
  elseif(NOT architectures)
    foveal_leave_out(${backend} "${setting} was empty")
  endif()
  set(${setting} "${architectures}")
endmacro()

include(${CMAKE_CURRENT_LIST_DIR}/find_cuda.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/find_rocm.cmake)

# Sets FOVEAL_METAL_CPP. On another system than macOS only the software model takes one.
function(foveal_choose_metal)
  if(FOVEAL_METAL_CPP)
    return()
  elseif(NOT CMAKE_SYSTEM_NAME STREQUAL Darwin)
    foveal_leave_out(metal "it needs macOS")
  elseif(NOT "${CMAKE_OSX_ARCHITECTURES};${CMAKE_SYSTEM_PROCESSOR}" MATCHES "arm64|aarch64")
    foveal_leave_out(metal "it needs Apple silicon, and the build was for ${CMAKE_SYSTEM_PROCESSOR}")
  else()
    foveal_find_header(headers Metal/Metal.hpp NEEDS MTLDevice
      URL https://developer.apple.com/metal/cpp/files/metal-cpp_26.zip
      SHA256 4df3c078b9aadcb516212e9cb03004cbc5ce9a3e9c068fa3144d021db585a3a4)
    if(NOT headers)
      foveal_leave_out(metal "FOVEAL_METAL_CPP named no folder of metal-cpp, and ${headers_failure}")
    endif()
    set(FOVEAL_METAL_CPP "${headers}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `report` to a line for each back end, and `entries` to those left out, as C++ initializers.
function(foveal_describe_backends)
  set(built cpu)
  set(lines "")
  set(entries "")
  foreach(backend cuda webgpu metal hip)
    get_property(reason GLOBAL PROPERTY foveal_without_${backend})
    string(TOUPPER ${backend} name)
    string(REPLACE ";" " " architectures "${FOVEAL_${name}_ARCHITECTURES}")
    if(reason)
      string(APPEND lines "\n  Without ${backend}: ${reason}.")
      string(APPEND entries "{DeviceKind::${backend}, R\"reason(${reason})reason\"},\n")
    elseif(architectures)
      string(APPEND built ", ${backend} (${architectures})")
    else()
      string(APPEND built ", ${backend}")
    endif()
  endforeach()
  set(report "Foveal's back ends: ${built}.${lines}" PARENT_SCOPE)
  set(entries "${entries}" PARENT_SCOPE)
endfunction()

# Says what is built: now, at the end of an install, and from the library.
function(foveal_report_backends)
  foveal_describe_backends()
  message(STATUS "${report}")
  file(CONFIGURE OUTPUT generated/left_out.inc CONTENT "@entries@" @ONLY)
  set_property(SOURCE src/dispatch/backends.cpp APPEND PROPERTY
    INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
  if(SKBUILD)
    file(WRITE ${PROJECT_BINARY_DIR}/backends.txt "\n${report}\n")
    # pip shows a build's output only with -v, so the report also goes to the terminal, if any.
    install(CODE "
      set(show \"${CMAKE_COMMAND}\" -E cat \"${PROJECT_BINARY_DIR}/backends.txt\")
      execute_process(COMMAND \${show})
      execute_process(COMMAND \${show} OUTPUT_FILE $<IF:$<PLATFORM_ID:Windows>,CON,/dev/tty>)"
      COMPONENT python)
  endif()
endfunction()
