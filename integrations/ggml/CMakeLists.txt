# libggml-foveal, the back end that llama.cpp loads. docs/guide/llama-cpp.md is its manual.
find_path(ggml_folder src/ggml-backend-impl.h PATHS ${FOVEAL_GGML_SOURCE}
  PATH_SUFFIXES ggml vendor/llama.cpp/ggml NO_DEFAULT_PATH NO_CACHE NO_CMAKE_FIND_ROOT_PATH)
if(NOT ggml_folder)
  message(FATAL_ERROR "FOVEAL_GGML_SOURCE is ${FOVEAL_GGML_SOURCE}, which has no "
    "ggml-backend-impl.h: expected the source folder of ggml, llama.cpp or llama-cpp-python.")
endif()
if(WIN32)
  message(FATAL_ERROR "libggml-foveal cannot be built for Windows. Unset FOVEAL_GGML_SOURCE.")
endif()
file(STRINGS ${ggml_folder}/CMakeLists.txt version REGEX "set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version "." version)
if(version VERSION_LESS 0.12)
  message(FATAL_ERROR "${ggml_folder} has ggml '${version}', expected 0.12 or newer.")
endif()

# ggml's functions come from the program that loads the library, so none of ggml is compiled.
add_library(foveal_ggml MODULE backend.cpp bands.cpp flash_attention.cpp mask.cpp threads.cpp)
target_include_directories(foveal_ggml SYSTEM PRIVATE ${ggml_folder}/include ${ggml_folder}/src)
target_compile_definitions(foveal_ggml PRIVATE FOVEAL_GGML_VERSION="${version}")
target_link_libraries(foveal_ggml PRIVATE foveal::foveal)
target_link_options(foveal_ggml PRIVATE $<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>)
set_target_properties(foveal_ggml PROPERTIES OUTPUT_NAME ggml-foveal
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
if(SKBUILD)
  install(TARGETS foveal_ggml LIBRARY DESTINATION foveal COMPONENT python)
else()
  install(TARGETS foveal_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
if(FOVEAL_PYTHON)
  add_dependencies(foveal_python foveal_ggml)
endif()
if(FOVEAL_PYTHON AND NOT SKBUILD)
  set_target_properties(foveal_ggml PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/foveal)
endif()
