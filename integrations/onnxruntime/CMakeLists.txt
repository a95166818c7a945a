foveal_find_header(headers onnxruntime_c_api.h NEEDS KernelContext_ParallelFor
  GIVEN "${FOVEAL_ONNXRUNTIME_HEADERS}" SUFFIXES onnxruntime onnxruntime/core/session
  CONDA onnxruntime-cpp=1.20.1=*cpu
  URL https://raw.githubusercontent.com/microsoft/onnxruntime/v1.20.1/include/onnxruntime/core/session/onnxruntime_c_api.h)
if(NOT headers)
  message(WARNING "The libraries for ONNX Runtime are left out: there is no onnxruntime_c_api.h of "
    "version 1.17 or newer, and ${headers_failure}. Set FOVEAL_ONNXRUNTIME_HEADERS to its folder.")
  return()
endif()

# ONNX Runtime loads these libraries and hands them all that they call, so they link only Foveal.
add_library(foveal_onnxruntime_objects OBJECT
  built_in.cpp library.cpp projected.cpp runtime.cpp widening.cpp)
target_include_directories(foveal_onnxruntime_objects SYSTEM PUBLIC ${headers})
target_link_libraries(foveal_onnxruntime_objects PUBLIC foveal::foveal)
if(MINGW)
  # The header uses two of Microsoft's words that MinGW lacks.
  target_compile_definitions(foveal_onnxruntime_objects PUBLIC _stdcall=__stdcall _Frees_ptr_opt_=)
endif()

function(foveal_add_operator_library target domains)
  add_library(${target} MODULE entry.cpp)
  target_compile_definitions(${target} PRIVATE FOVEAL_BUILDING FOVEAL_DOMAINS=${domains})
  target_link_libraries(${target} PRIVATE foveal_onnxruntime_objects)
  # Sessions may outlive the options that loaded it.
  foveal_stay_loaded(${target})
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  install(TARGETS ${target} LIBRARY DESTINATION ${foveal_libraries})
  if(FOVEAL_PYTHON)
    add_dependencies(foveal_python ${target})
  endif()
  if(FOVEAL_PYTHON AND NOT SKBUILD)
    set_target_properties(${target} PROPERTIES
      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/foveal)
  endif()
endfunction()

foveal_add_operator_library(foveal_onnxruntime all)
foveal_add_operator_library(foveal_onnxruntime_standard standard)
