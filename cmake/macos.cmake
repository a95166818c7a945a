# Cross-compiles for Apple silicon with the `zig` on the path. Nothing that it links is meant to run.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# Zig builds its C++ library at the first link, which a run that only compiles can do without.
set(CMAKE_C_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
find_program(CMAKE_AR llvm-ar-22 REQUIRED)
find_program(CMAKE_RANLIB llvm-ranlib-22 REQUIRED)
find_program(CMAKE_INSTALL_NAME_TOOL llvm-install-name-tool-22 REQUIRED)

# Zig links no bundles, so a shared library stands in for each.
file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/rules.cmake CONTENT "set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)\n")
set(CMAKE_USER_MAKE_RULES_OVERRIDE_CXX ${CMAKE_BINARY_DIR}/rules.cmake)

set(sdk ${CMAKE_BINARY_DIR}/sdk)
foreach(driver cc c++)
  file(CONFIGURE OUTPUT ${sdk}/${driver} CONTENT "#!/bin/sh\nexec zig ${driver} -target aarch64-macos.14.0 \"$@\"\n")
  file(CHMOD ${sdk}/${driver} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endforeach()
set(CMAKE_C_COMPILER ${sdk}/cc)
set(CMAKE_CXX_COMPILER ${sdk}/c++)

# Stand-ins for what only Apple's SDK has: two headers that metal-cpp names, and its frameworks.
file(CONFIGURE OUTPUT ${sdk}/CoreFoundation/CoreFoundation.h CONTENT [[
#include <TargetConditionals.h>
#include <dispatch/dispatch.h>
#include <mach/mach.h>
#include <string.h>
using CFTimeInterval = double;
using CFTypeRef = const void*;
]])
file(CONFIGURE OUTPUT ${sdk}/IOSurface/IOSurfaceRef.h CONTENT "using IOSurfaceRef = struct IOSurface*;\n")
foreach(name Foundation Metal)
  file(CONFIGURE OUTPUT ${sdk}/${name}.framework/${name}.tbd CONTENT [[
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '/System/Library/Frameworks/${name}.framework/${name}'
...
]])
endforeach()
set(CMAKE_CXX_FLAGS_INIT "-isystem \"${sdk}\"")
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-F\"${sdk}\" -undefined dynamic_lookup")
