# `cmake --install`, and find_package(foveal) on what it leaves. The library is shared and keeps its
# dependencies to itself, so the exported targets are the whole package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  # All goes into the Python package, where the module finds the library beside it.
  set(foveal_binaries foveal)
  set(foveal_libraries foveal)
  set(headers foveal/include)
  set(package_folder foveal/cmake)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
else()
  set(foveal_binaries ${CMAKE_INSTALL_BINDIR})
  set(foveal_libraries ${CMAKE_INSTALL_LIBDIR})
  set(headers ${CMAKE_INSTALL_INCLUDEDIR})
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
  # Not in a wheel, which holds no links.
  set_target_properties(foveal PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
if(NOT FOVEAL_SELF_CONTAINED)
  set_target_properties(foveal PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
if(SKBUILD AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Where pip puts the libraries that are loaded at run time: ROCm's, and cuBLASLt of CUDA 12 and 13.
  set_property(TARGET foveal PROPERTY INSTALL_RPATH
    $ORIGIN/../_rocm_sdk_core/lib $ORIGIN/../nvidia/cublas/lib $ORIGIN/../nvidia/cu13/lib)
endif()

install(TARGETS foveal EXPORT foveal INCLUDES DESTINATION ${headers}
  RUNTIME DESTINATION ${foveal_binaries}
  LIBRARY DESTINATION ${foveal_libraries}
  ARCHIVE DESTINATION ${foveal_libraries})
install(DIRECTORY include/foveal DESTINATION ${headers})
install(EXPORT foveal NAMESPACE foveal:: FILE foveal-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/foveal-config-version.cmake DESTINATION ${package_folder})
