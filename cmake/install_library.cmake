# Installs the shared library, its headers, and the files for CMake and pkg-config. All paths in
# them are relative, so a prefix may be moved.

include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/headrace")

# Only the shared library: the static one would bring its copies of fmt and liburing into a program.
set_target_properties(headrace_shared PROPERTIES EXPORT_NAME headrace)
if(SKBUILD)
  # A wheel cannot hold symbolic links. So the file is named by its SONAME, and libheadrace.so is a
  # linker script.
  get_target_property(soversion headrace_shared SOVERSION)
  set_target_properties(headrace_shared PROPERTIES VERSION ${soversion})
  file(CONFIGURE OUTPUT wheel/libheadrace.so CONTENT "INPUT(libheadrace.so.${soversion})\n")
  install(FILES "${PROJECT_BINARY_DIR}/wheel/libheadrace.so" TYPE LIB)
  set(links NAMELINK_SKIP)
else()
  set(links "")
endif()
install(TARGETS headrace_shared EXPORT headrace-targets LIBRARY ${links}
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT headrace-targets NAMESPACE headrace:: DESTINATION "${package_folder}")
if(HEADRACE_STATIC_LIBSTDCXX)
  install(FILES include/headrace/headrace.h DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/headrace")
else()
  install(DIRECTORY include/headrace TYPE INCLUDE)
endif()

# The build folder has the package and the headers too, where `headrace config` looks for them.
set(built_package "${PROJECT_BINARY_DIR}/lib/cmake/headrace")
configure_file(cmake/headrace-config.cmake "${built_package}/headrace-config.cmake" COPYONLY)
write_basic_package_version_file("${built_package}/headrace-config-version.cmake"
                                 COMPATIBILITY SameMinorVersion)
export(EXPORT headrace-targets NAMESPACE headrace:: FILE "${built_package}/headrace-targets.cmake")
if(NOT EXISTS "${PROJECT_BINARY_DIR}/include")
  file(REAL_PATH "${PROJECT_BINARY_DIR}" build_folder)
  file(RELATIVE_PATH headers "${build_folder}" "${PROJECT_SOURCE_DIR}/include")
  file(CREATE_LINK "${headers}" "${PROJECT_BINARY_DIR}/include" SYMBOLIC)
endif()
install(FILES cmake/headrace-config.cmake "${built_package}/headrace-config-version.cmake"
        DESTINATION "${package_folder}")

file(RELATIVE_PATH headers_from_pkgconfig "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/headrace.pc.in headrace.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/headrace.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
