# What a wheel holds beside the Python sources. Both programs have the library linked in.

install(TARGETS headrace_python LIBRARY DESTINATION headrace)
install(FILES "$<TARGET_FILE_DIR:headrace_python>/_core.pyi" DESTINATION headrace)
install(TARGETS headrace_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
headrace_install_command_data("${SKBUILD_DATA_DIR}/share")
