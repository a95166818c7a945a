target_sources(foveal_objects PRIVATE functions.cpp translate.cpp)
