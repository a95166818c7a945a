# fmt and Highway: the installed packages, else their headers alone. Nothing of their own builds runs.
include(${CMAKE_CURRENT_LIST_DIR}/downloads.cmake)

# Makes the target package::package, and sets `package`_headers if it is not an installed one's.
function(foveal_require package minimum setting header)
  if(NOT ${setting} AND NOT FOVEAL_SELF_CONTAINED AND NOT TARGET ${package}::${package})
    find_package(${package} ${minimum} CONFIG QUIET)
  endif()
  if(TARGET ${package}::${package})
    return()
  endif()
  foveal_find_header(headers ${header} PINNED GIVEN "${${setting}}" ${ARGN})
  if(NOT headers)
    message(FATAL_ERROR "${package} is not installed, and ${headers_failure}. Install it, or set "
      "${setting} to the folder that holds ${header}.")
  endif()
  add_library(${package}::${package} INTERFACE IMPORTED)
  target_include_directories(${package}::${package} INTERFACE ${headers})
  set(${package}_headers ${headers} PARENT_SCOPE)
endfunction()

foveal_require(fmt 9.1 FOVEAL_FMT_HEADERS fmt/format-inl.h NEEDS FMT_FUNC CONDA fmt=12.1.0
  URL https://github.com/fmtlib/fmt/archive/refs/tags/12.1.0.tar.gz
  SHA256 ea7de4299689e12b6dddd392f9896f08fb0777ac7168897a244a6d6085043fea)
if(fmt_headers)
  add_library(foveal_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/format.cpp)
  target_include_directories(foveal_fmt SYSTEM PRIVATE ${fmt_headers})
  target_link_libraries(fmt::fmt INTERFACE foveal_fmt)
endif()

foveal_require(hwy 1.0.3 FOVEAL_HIGHWAY_HEADERS hwy/highway.h NEEDS HWY_NAMESPACE CONDA libhwy=1.2.0
  URL https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz
  SHA256 7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343)
if(hwy_headers)
  # Its assertions are all that would call its library.
  target_compile_definitions(hwy::hwy INTERFACE HWY_STATIC_DEFINE HWY_IS_DEBUG_BUILD=0)
endif()

find_package(Threads REQUIRED)

if(FOVEAL_TESTS)
  if(NOT FETCHCONTENT_SOURCE_DIR_GTEST)
    find_package(GTest 1.12 CONFIG QUIET)
  endif()
  if(NOT GTest_FOUND)
    include(FetchContent)
    set(INSTALL_GTEST OFF)
    set(gtest_force_shared_crt ON CACHE BOOL "")
    FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git
      GIT_TAG v1.16.0 GIT_SHALLOW ON)
    FetchContent_MakeAvailable(GTest)
  endif()
endif()
