# The host side that Metal, HIP and their software model share. It is built only for one of those.
add_library(foveal_simt STATIC EXCLUDE_FROM_ALL backend.cpp job.cpp launch.cpp routes.cpp)
target_include_directories(foveal_simt PRIVATE .. ../../include)
target_compile_definitions(foveal_simt PRIVATE FOVEAL_BUILDING)
target_link_libraries(foveal_simt PRIVATE fmt::fmt)
