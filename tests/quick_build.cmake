# Builds for a sanitizer or an emulator run few cases, so most of their time goes into compiling.

# Only the code that loops over elements is optimized.
get_target_property(unoptimized foveal_objects SOURCES)
list(FILTER unoptimized EXCLUDE REGEX "src/(cpu/isa/|reference/|verify/(judge|sample|values))")
set_property(SOURCE ${unoptimized} TARGET_DIRECTORY foveal_objects APPEND PROPERTY COMPILE_OPTIONS -O0)

if(FOVEAL_SANITIZE)
  # Only the library is instrumented. The tests get a plain build's flags, so that a compiler cache
  # serves both.
  set(CMAKE_CXX_FLAGS_RELEASE ${CMAKE_CXX_FLAGS_RELEASE_INIT})
  set_property(TARGET foveal_tests PROPERTY COMPILE_OPTIONS -Wall -Wextra -O0)
endif()
