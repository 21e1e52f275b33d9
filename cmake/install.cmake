# What `cmake --install` and CPack lay out. All paths in it are relative, so a prefix may be moved.

include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME headrace)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/headrace")

# Only the shared library: the static one would bring its copies of fmt and liburing into a program.
set_target_properties(headrace_shared PROPERTIES EXPORT_NAME headrace)
install(TARGETS headrace_shared EXPORT headrace-targets
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT headrace-targets NAMESPACE headrace:: DESTINATION "${package_folder}")
install(DIRECTORY include/headrace TYPE INCLUDE)
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DOCDIR}" RENAME copyright)
install(FILES NOTICE DESTINATION "${CMAKE_INSTALL_DOCDIR}")

if(TARGET headrace_mpi_shared)
  set_target_properties(headrace_mpi_shared PROPERTIES EXPORT_NAME mpi)
  install(TARGETS headrace_mpi_shared EXPORT headrace-mpi-targets COMPONENT mpi)
  install(EXPORT headrace-mpi-targets NAMESPACE headrace:: DESTINATION "${package_folder}"
          COMPONENT mpi)
endif()

if(HEADRACE_BUILD_COMMAND)
  install(TARGETS headrace_cli)
  headrace_install_command_data("${CMAKE_INSTALL_DATADIR}")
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

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The Headrace project")
  set(CPACK_PACKAGE_DESCRIPTION "The headrace command, and the shared library with its headers.")
  set(CPACK_STRIP_FILES ON)
  # Without the MPI library, which is bound to one MPI.
  set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};headrace;headrace;/")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libcurl4, libopenblas0-pthread, libssl3")
  include(CPack)
endif()
