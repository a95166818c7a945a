# Cross-compiles for 64-bit Arm on Debian or Ubuntu, and runs the tests under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# No Arm packages are needed: Highway serves as headers, and fmt and GoogleTest are built from source.
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
foreach(package fmt hwy)
  if(NOT TARGET ${package}::${package})
    add_library(${package}::${package} INTERFACE IMPORTED)
  endif()
endforeach()
set(is_linked "$<NOT:$<IN_LIST:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY$<SEMICOLON>STATIC_LIBRARY>>")
set_target_properties(fmt::fmt PROPERTIES
  INTERFACE_SOURCES "$<${is_linked}:${CMAKE_CURRENT_LIST_DIR}/../web/src/format.cpp>")
