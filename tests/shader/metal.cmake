# The tests of the label metal.
add_library(foveal_model_driver STATIC metal_driver.cpp)
target_compile_definitions(foveal_model_driver PRIVATE FOVEAL_BUILDING)
target_link_libraries(foveal_model_driver PRIVATE foveal_model fmt::fmt)
foveal_add_metal(foveal_model_driver)
target_sources(foveal_model_tests PRIVATE metal_host_test.cpp)

foveal_add_gpu(apple metal apple_module.cpp "" 0 1)
if(NOT FOVEAL_QUICK_BUILD)
  # These are slow, and test the grids, which all the GPUs share.
  foveal_add_model_test(apple.batches metal apple "*65536/metal*")
endif()
foveal_add_model_test(apple.traffic metal apple "Traffic.*")
foveal_add_model_test(Metal.Host metal apple "MetalHost.*")
foveal_add_python_test(Metal.Python metal apple check_python.py metal)
foveal_add_python_test(Metal.Tensors metal apple check_mps_tensors.py $<TARGET_FILE:foveal>)
foveal_plant_faults(metal metal/matrix.h "\\(lane >> 2 & 4\\) \\+ \\(lane >> 1 & 3\\)" "lane / 4")

set(generated ${PROJECT_BINARY_DIR}/metal)
add_test(NAME Metal.Language COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_msl.py
  ${FOVEAL_CLANG} ${generated}/foveal.metal)

foreach(header CoreFoundation/CoreFoundation.h IOSurface/IOSurfaceRef.h TargetConditionals.h
    dispatch/dispatch.h mach/mach.h objc/message.h objc/runtime.h)
  file(CONFIGURE OUTPUT sdk/${header} CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/apple_sdk.hpp\"\n")
endforeach()
set(on_linux -fblocks -isystem${CMAKE_CURRENT_BINARY_DIR}/sdk)
target_compile_options(foveal_metal_driver PRIVATE ${on_linux})
add_test(NAME Metal.HostTypes COMMAND ${FOVEAL_CLANG} -std=c++20 -fsyntax-only -Wall -Wextra -Werror
  ${on_linux} -isystem${FOVEAL_METAL_CPP} -I${generated} -Isrc -Iinclude src/metal/driver.cpp
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(Metal.Language Metal.HostTypes PROPERTIES LABELS metal)
