# Installs BUILD, moves the result, and builds and runs the examples of SOURCE against it.
set(folder "${BUILD}/tests/install test")
file(REMOVE_RECURSE ${folder})
function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/first)
file(RENAME ${folder}/first ${folder}/prefix)

function(expect example wanted)
  set(flags "-Wall -Wextra -Wpedantic -Werror")
  run(${CMAKE_COMMAND} -S ${SOURCE}/examples/${example} -B ${folder}/${example} -G ${GENERATOR}
    -DCMAKE_PREFIX_PATH=${folder}/prefix -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
    -DCMAKE_C_FLAGS=${flags} -DCMAKE_CXX_FLAGS=${flags} --no-warn-unused-cli ${ARGN})
  run(${CMAKE_COMMAND} --build ${folder}/${example})
  execute_process(COMMAND ${folder}/${example}/example
    OUTPUT_VARIABLE printed OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT printed STREQUAL wanted)
    message(FATAL_ERROR "examples/${example} printed '${printed}', expected '${wanted}'")
  endif()
endfunction()

expect(cpp "out: 1 10 2 20 3 30" -DCMAKE_CXX_COMPILER=${CXX})
expect(c "out: 3 30" -DCMAKE_C_COMPILER=${CC} -DCMAKE_C_STANDARD=99)
file(REMOVE_RECURSE ${folder})
