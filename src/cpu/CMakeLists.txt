target_sources(foveal_objects PRIVATE backend.cpp)
