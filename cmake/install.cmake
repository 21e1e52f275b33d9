# What `cmake --install` and CPack lay out.

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME headrace)
include("${CMAKE_CURRENT_LIST_DIR}/install_library.cmake")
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
