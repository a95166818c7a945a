# The tests of src/platform, as a program that needs nothing else of the library.
add_library(foveal_test_module MODULE module.cpp)
target_include_directories(foveal_test_module PRIVATE ../../include)
target_compile_definitions(foveal_test_module PRIVATE FOVEAL_BUILDING)
foveal_stay_loaded(foveal_test_module)

get_target_property(sources foveal_objects SOURCES)
list(FILTER sources INCLUDE REGEX "src/platform/[^/]*$")
add_executable(foveal_platform_tests platform.cpp ${sources})
target_include_directories(foveal_platform_tests PRIVATE .. ../../include ../../src)
target_compile_definitions(foveal_platform_tests PRIVATE
  FOVEAL_BUILDING FOVEAL_TEST_MODULE="$<TARGET_FILE:foveal_test_module>")
target_compile_options(foveal_platform_tests PRIVATE ${foveal_gnu_option}-O0)
target_link_libraries(foveal_platform_tests PRIVATE fmt::fmt GTest::gmock_main Threads::Threads
  ${CMAKE_DL_LIBS})
add_dependencies(foveal_platform_tests foveal_test_module)
add_test(NAME Platform COMMAND foveal_platform_tests)
set_tests_properties(Platform PROPERTIES LABELS platform)
