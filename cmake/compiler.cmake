# The language, and what each compiler needs to be told.
if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
  message(FATAL_ERROR "The compiler is Microsoft's cl, expected clang-cl or MinGW: the CPU kernels need "
    "GNU's extensions. Install Visual Studio's \"C++ Clang tools\", and name clang-cl as the compiler.")
endif()

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# MSVC is true for clang-cl, which takes GNU's options behind a prefix.
if(MSVC)
  set(foveal_gnu_option /clang:)
  add_compile_options(/W4 /utf-8 /bigobj)
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>")
endif()

if(WIN32)
  add_compile_definitions(NOMINMAX=1 WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()
if(MINGW)
  # Each binary carries MinGW's runtime, which no other machine has.
  add_link_options(-static)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC stores vectors as if Windows aligned the stack to their size, which it does not.
    add_compile_options(-Wa,-muse-unaligned-vector-move,-mbig-obj)
  endif()
elseif(FOVEAL_SELF_CONTAINED AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Only a new compiler's own C++ library will do, so each binary carries a private copy.
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL)
endif()

if(FOVEAL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizers};-g1;-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()
