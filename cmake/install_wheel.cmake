# What a wheel holds beside the Python sources. The module and the command have the library linked
# in. The shared library is for other languages, and goes into the environment's own prefix.

include("${CMAKE_CURRENT_LIST_DIR}/install_library.cmake")
install(TARGETS headrace_python LIBRARY DESTINATION "${SKBUILD_PLATLIB_DIR}/headrace")
install(FILES "$<TARGET_FILE_DIR:headrace_python>/_core.pyi"
        DESTINATION "${SKBUILD_PLATLIB_DIR}/headrace")
install(TARGETS headrace_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
headrace_install_command_data(share)
