# The host side that Metal, HIP and their software model share. It is built only for one of those.
add_library(foveal_shader STATIC EXCLUDE_FROM_ALL arguments.cpp backend.cpp job.cpp launch.cpp routes.cpp)
target_include_directories(foveal_shader PRIVATE .. ../../include)
target_compile_definitions(foveal_shader PRIVATE FOVEAL_BUILDING)
target_link_libraries(foveal_shader PRIVATE fmt::fmt)
