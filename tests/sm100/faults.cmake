# Planted faults. Each builds the kernel from a copy of one header with one mistake in it, and the
# conformance suite has to fail with the given words. One shape in bf16 keeps the builds short.
add_custom_target(foveal_sm100_faults)

function(foveal_plant_fault name header right wrong symptom)
  set(original ${library}/cuda/sm100/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(FIND "${text}" "${right}" found)
  if(found LESS 0)
    message(FATAL_ERROR "The fault ${name} replaces '${right}', which ${header} no longer has")
  endif()
  string(REPLACE "${right}" "${wrong}" text "${text}")
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(CONFIGURE OUTPUT ${folder}/cuda/sm100/${header} CONTENT "@text@" @ONLY)

  set(target foveal_sm100_fault_${name})
  foveal_add_modelled_kernel(${target}_kernel OBJECT 1 1 ${folder})
  foveal_add_modelled_suite(${target} ${target}_kernel)
  add_dependencies(foveal_sm100_faults ${target})
  add_test(NAME Sm100Fault.${name}
    COMMAND ${target} --gtest_filter=*.LongKeysWithRisingScores/cuda_sm100_decode)
  set_tests_properties(Sm100Fault.${name} PROPERTIES ${on_hopper} PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

foveal_plant_fault(row_stride descriptors.hpp
  "kEightRows = 8 *" "kEightRows = 4 *" "WRONG")
foveal_plant_fault(swizzle_mode descriptors.hpp
  "kSwizzle = 2U << 29" "kSwizzle = 4U << 29" "a matrix descriptor that is invalid")
foveal_plant_fault(wrong_lane shapes.hpp
  "scorer % 4 * 32" "(scorer + 1) % 4 * 32" "a lane outside the warp's quarter")
foveal_plant_fault(dropped_commit_wait scorer.cuh
  "await(shared_.summed[slab.index], summed_.next(slab.index))" ""
  "before its commit is awaited|nothing has written")
foveal_plant_fault(dropped_commit issuer.cuh
  "commit(shared_.summed[step.slab])" "" "a wait that does not end")
foveal_plant_fault(dropped_load_wait output.cuh
  "await_loads(to)" "" "before their load is awaited")
foveal_plant_fault(dropped_store_wait scorer.cuh
  "await_stores()" "" "before their store is awaited")
foveal_plant_fault(dropped_fence issuer.cuh
  "fence_after_sync()" "" "is awaited and handed over")
foveal_plant_fault(dropped_rescale output.cuh
  "part.scale_rows(factors)" "" "WRONG")
foveal_plant_fault(divergence scorer.cuh
  "await_stores()" "if (lane_index() < 16) await_stores()" "a divergent collective")
foveal_plant_fault(too_few_columns kernel.cuh
  "mailbox, kTensorColumns" "mailbox, kTensorColumns / 2" "use of unallocated columns")
foveal_plant_fault(missing_release kernel.cuh
  "tensor_memory.release()" "{}" "without releasing its columns")

# On a Blackwell, only the doctor stands between such a fault and the planner.
add_test(NAME Sm100Fault.dropped_rescale_in_the_doctor
  COMMAND foveal_sm100_fault_dropped_rescale --gtest_filter=Sm100Trust.*)
set_tests_properties(Sm100Fault.dropped_rescale_in_the_doctor PROPERTIES ${on_hopper}
  PASS_REGULAR_EXPRESSION "rising[^W]*WRONG")
