# Modules built from the kernels with one mistake each. The conformance suite has to judge them wrong.

# Copies a file of src/ into a module's own folder, with the text that matches `pattern` replaced.
function(foveal_patch module file pattern replacement)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${file})
  file(READ ${PROJECT_SOURCE_DIR}/src/${file} original)
  string(REGEX REPLACE "${pattern}" "${replacement}" patched "${original}")
  if(patched STREQUAL original)
    message(FATAL_ERROR "src/${file} has nothing that matches ${pattern}")
  endif()
  file(CONFIGURE OUTPUT faults/${module}/${file} CONTENT "@patched@" @ONLY)
endfunction()

function(foveal_plant backend fault file pattern replacement)
  set(module ${backend}_${fault})
  foveal_patch(${module} ${file} "${pattern}" "${replacement}")
  # One kernel is enough to show it.
  set(others "\nFOVEAL_(KERNEL\\([a-eg-z]|ATTEND\\(attend_(f16_[^6]|[^f]|f3))[^\n]*")
  if(backend STREQUAL metal)
    foveal_patch(${module} metal/kernels.metal "${others}" "")
    foveal_add_module(${module} metal apple_module.cpp)
  else()
    foveal_patch(${module} hip/kernels.hip "${others}" "")
    file(CONFIGURE OUTPUT faults/${module}/hip/decomposed.hip CONTENT "")
    foveal_add_module(${module} hip amd_module.cpp __GFX11__ FOVEAL_GPU="gfx1100")
  endif()
  target_include_directories(${module} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/faults/${module})
  target_compile_options(${module} PRIVATE -O1 -w)
  set_target_properties(${module} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  foveal_add_model_test(Fault.${module} ${backend} ${module}
    "*.SameShapeWithOtherStrides/${backend}_prefill:*.MaskHidesWholeRows/${backend}_decode"
    "FOVEAL_TEST_CASE=64 f16")
  set_tests_properties(Fault.${module} PROPERTIES PASS_REGULAR_EXPRESSION "\\)WRONG")
endfunction()

# foveal_plant_faults(BACKEND FILE PATTERN REPLACEMENT), where the last three spoil the lane layout.
function(foveal_plant_faults backend file pattern replacement)
  if(FOVEAL_QUICK_BUILD)
    return()
  endif()
  foveal_plant(${backend} wrong_layout ${file} "${pattern}" "${replacement}")
  foveal_plant(${backend} dropped_barrier shader/kernels/attention.h
    "[^\n]*// The block is used up" "//")
  # The second pass over a tile whose output is not finite would make up for this one.
  foveal_patch(${backend}_unzeroed_tail shader/kernels/attention.h "is_careful \\|\\|" "true ||")
  foveal_plant(${backend} unzeroed_tail shader/kernels/stage.h
    "(Piece fetched\\[4\\])" "if (!read_place(source.places, row).exists()) continue; \\1")
endfunction()
