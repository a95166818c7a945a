# `cmake --install`, and find_package(foveal) on what it leaves. The library is shared and keeps its
# dependencies to itself, so the exported targets are the whole package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
set_target_properties(foveal PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS foveal EXPORT foveal INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foveal TYPE INCLUDE)
install(EXPORT foveal NAMESPACE foveal:: FILE foveal-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/foveal-config-version.cmake DESTINATION ${package_folder})
