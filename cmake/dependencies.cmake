# An installed package where there is one, else a pinned download.
include(FetchContent)

function(foveal_require package minimum repository tag)
  if(TARGET ${package}::${package})
    return()
  endif()
  find_package(${package} ${minimum} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endfunction()

set(FMT_INSTALL OFF)
foveal_require(fmt 9.1 https://github.com/fmtlib/fmt.git 11.1.4)

foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF)
endforeach()
foveal_require(hwy 1.0.3 https://github.com/google/highway.git 1.2.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(Threads REQUIRED)

if(FOVEAL_TESTS)
  set(INSTALL_GTEST OFF)
  foveal_require(GTest 1.12 https://github.com/google/googletest.git v1.16.0)
endif()
