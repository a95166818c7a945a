# Cross-compiles for 64-bit Arm on Debian or Ubuntu, and runs the tests under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# No Arm packages are needed: the host's headers of fmt and Highway serve, and GoogleTest's source.
set(FOVEAL_FMT_HEADERS /usr/include)
set(FOVEAL_HIGHWAY_HEADERS /usr/include)
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
