find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED NO_CMAKE_FIND_ROOT_PATH)

# The build requirement apache-tvm-ffi, from DLPack's maintainers, brings its header.
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "import importlib.util; print(*importlib.util.find_spec('tvm_ffi').submodule_search_locations)"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
foveal_find_header(dlpack_headers dlpack.h NEEDS DLPackExchangeAPIHeader
  GIVEN "${FOVEAL_DLPACK_HEADERS}" HINTS ${tvm_ffi} SUFFIXES dlpack include/dlpack CONDA dlpack=1.3
  URL https://raw.githubusercontent.com/dmlc/dlpack/v1.3/include/dlpack/dlpack.h)
if(NOT dlpack_headers)
  message(FATAL_ERROR "There is no dlpack.h of version 1.3 or newer, and ${dlpack_headers_failure}. "
    "Run `pip install apache-tvm-ffi`, or set FOVEAL_DLPACK_HEADERS to its folder.")
endif()

# A wheel for other machines asks for Python's stable ABI, whose calls cost a little more.
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(foveal_python ${abi} NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/accuracy.cpp
  binding/arrays.cpp
  binding/attention.cpp
  binding/backward.cpp
  binding/block_mask.cpp
  binding/cache.cpp
  binding/doctor.cpp
  binding/gil.cpp
  binding/memory.cpp
  binding/module.cpp
  binding/onnx.cpp
  binding/options.cpp
  binding/origins.cpp
  binding/step.cpp
  binding/torch.cpp
  binding/torch_sdpa.cpp
  binding/trace.cpp
  binding/tuning.cpp)
target_include_directories(foveal_python SYSTEM PRIVATE ${dlpack_headers})
target_link_libraries(foveal_python PRIVATE foveal::foveal)
set_target_properties(foveal_python PROPERTIES OUTPUT_NAME _core)
if(FOVEAL_WEBGPU_HEADERS)
  target_sources(foveal_python PRIVATE binding/webgpu.cpp)
  set_source_files_properties(binding/module.cpp PROPERTIES COMPILE_DEFINITIONS FOVEAL_WITH_WEBGPU)
endif()

# The build requirement jaxlib has the headers of XLA's foreign function interface.
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "import importlib.util; print(*importlib.util.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT WIN32 AND EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
  target_sources(foveal_python PRIVATE binding/jax.cpp)
  target_include_directories(foveal_python SYSTEM PRIVATE ${jaxlib}/include)
  set_property(SOURCE binding/module.cpp APPEND PROPERTY COMPILE_DEFINITIONS FOVEAL_WITH_XLA)
endif()

if(SKBUILD)
  set_target_properties(foveal_python PROPERTIES
    INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  install(TARGETS foveal_python LIBRARY DESTINATION foveal COMPONENT python)
else()
  # In place: with python/ on its path, an interpreter imports the package from the checkout.
  set_target_properties(foveal_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/foveal)
  # Windows looks for the library beside the module.
  set_target_properties(foveal PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/foveal)
endif()
