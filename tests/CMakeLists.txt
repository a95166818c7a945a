# One program holds every C++ test. A folder is a ctest label: `ctest -L conformance`.
include(GoogleTest)
option(FOVEAL_QUICK_BUILD "Compile less for sanitizers, emulators and software models" OFF)

file(GLOB sources CONFIGURE_DEPENDS cache/*.cpp conformance/*.cpp core/*.cpp cpu/*.cpp)
if(CMAKE_CROSSCOMPILING OR WIN32)
  # The core is the same on every CPU, and its tests need POSIX.
  list(FILTER sources EXCLUDE REGEX "/tests/core/[^/]*$")
  list(APPEND sources core/support.cpp)
endif()
if(FOVEAL_CUDA_ARCHITECTURES)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
endif()
add_executable(foveal_tests ${sources} ${cuda_sources})
if(FOVEAL_WEBGPU_HEADERS)
  file(GLOB webgpu_sources CONFIGURE_DEPENDS webgpu/*.cpp)
  if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    # These plant faults through ELF's tables of imports.
    list(FILTER webgpu_sources EXCLUDE REGEX "/(failures|faults|imports).cpp$")
  endif()
  target_sources(foveal_tests PRIVATE ${webgpu_sources})
  set_source_files_properties(${webgpu_sources}
    PROPERTIES COMPILE_OPTIONS ${foveal_webgpu_include})
  if(FOVEAL_PYTHON AND NOT CMAKE_CROSSCOMPILING AND NOT WIN32)
    add_subdirectory(webgpu/dawn)
  endif()
endif()
target_include_directories(foveal_tests PRIVATE .)
target_link_libraries(foveal_tests PRIVATE foveal_objects GTest::gmock_main)
target_compile_definitions(foveal_tests PRIVATE FOVEAL_SANITIZE=$<BOOL:${FOVEAL_SANITIZE}>)
# The work is done in the library, and optimizing GoogleTest's macros triples the build time.
target_compile_options(foveal_tests PRIVATE ${foveal_gnu_option}-O0)

if(FOVEAL_QUICK_BUILD AND (FOVEAL_SANITIZE OR CMAKE_CROSSCOMPILING))
  include(quick_build.cmake)
endif()

if(NOT FOVEAL_SANITIZE)
  add_subdirectory(platform)
endif()
if(NOT FOVEAL_SANITIZE AND NOT CMAKE_CROSSCOMPILING AND NOT WIN32)
  include(decomposed/decomposed.cmake)
  # All that threads share, alone, since ThreadSanitizer has to compile each of its sources.
  add_executable(foveal_race_tests EXCLUDE_FROM_ALL races/races.cpp ../src/core/settings.cpp
    ../src/cpu/cancellation.cpp ../src/cpu/thread_pool.cpp ../src/platform/cpus.cpp
    ../src/platform/environment.cpp ../src/platform/fork.cpp)
  target_include_directories(foveal_race_tests PRIVATE ../include ../src)
  target_compile_options(foveal_race_tests PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(foveal_race_tests PRIVATE -fsanitize=thread)
  target_link_libraries(foveal_race_tests PRIVATE fmt::fmt GTest::gtest_main Threads::Threads)
endif()
if(FOVEAL_MODEL_TESTS)
  add_subdirectory(shader)
endif()

function(foveal_label label filter)
  gtest_discover_tests(foveal_tests TEST_FILTER ${filter} DISCOVERY_MODE PRE_TEST
    DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES LABELS ${label})
endfunction()
foveal_label(conformance "Conformance/*")
foveal_label(cpu "Cpu*")
foveal_label(core "-Conformance/*:Cpu*")

option(FOVEAL_SM100_TESTS "Build the checks of the Blackwell kernels that need no Blackwell" OFF)
if(FOVEAL_SM100_TESTS)
  add_subdirectory(sm100)
endif()

if(NOT FOVEAL_SANITIZE AND NOT CMAKE_CROSSCOMPILING AND NOT WIN32)
  add_test(NAME Install.ExamplesBuildAndRun COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR}
    -DCC=${CMAKE_C_COMPILER} -DCXX=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/install.cmake)
  set_tests_properties(Install.ExamplesBuildAndRun PROPERTIES LABELS install)
  # Never run. With these the linters know how the examples are compiled.
  add_library(foveal_examples OBJECT EXCLUDE_FROM_ALL ../examples/c/main.c ../examples/cpp/main.cpp)
  target_link_libraries(foveal_examples PRIVATE foveal::foveal)
endif()
