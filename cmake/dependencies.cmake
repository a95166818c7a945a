# An installed package where there is one, else a pinned download.
include(FetchContent)

function(foveal_require package minimum repository tag)
  find_package(${package} ${minimum} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endfunction()

foveal_require(fmt 9.1 https://github.com/fmtlib/fmt.git 11.1.4)
