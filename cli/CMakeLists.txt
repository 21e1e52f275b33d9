add_executable(headrace_cli command_line.cpp) # It alone includes CLI11, and is slow to compile.
headrace_add_unit(headrace_cli commands FOLDERS . EXCEPT command_line.cpp)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
target_include_directories(headrace_cli PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(headrace_cli PRIVATE headrace_diagnose)
# Arguments and printing need no speed, and this halves their time to compile.
target_compile_options(headrace_cli PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_definitions(headrace_cli PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(headrace_cli PRIVATE headrace_bench CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_libraries(headrace_cli PRIVATE headrace_monitor headrace_verify)

# `headrace completion` prints these.
foreach(shell bash fish zsh)
  file(READ shells/headrace.${shell} ${shell})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shells/headrace.${shell})
endforeach()
configure_file(shells/scripts.hpp.in shell_scripts.hpp @ONLY)

function(headrace_install_completion share)
  set(shells "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shells")
  install(FILES "${shells}/headrace.bash" DESTINATION "${share}/bash-completion/completions"
          RENAME headrace)
  install(FILES "${shells}/headrace.fish" DESTINATION "${share}/fish/vendor_completions.d")
  # Debian's zsh looks in the first under /usr/local, and in the second under /usr.
  foreach(folder site-functions vendor-completions)
    install(FILES "${shells}/headrace.zsh" DESTINATION "${share}/zsh/${folder}" RENAME _headrace)
  endforeach()
endfunction()
