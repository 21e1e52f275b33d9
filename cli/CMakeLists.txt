# Each folder is a library, so that tests and benchmarks can link it without the rest.
function(headrace_add_command_library name)
  add_library(headrace_${name} STATIC)
  target_include_directories(headrace_${name} PUBLIC .)
  target_link_libraries(headrace_${name} PUBLIC headrace headrace_internal nlohmann_json::nlohmann_json ${ARGN})
  target_compile_definitions(headrace_${name} PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
endfunction()

set(shared command.cpp output.cpp scratch.cpp test_data.cpp)
headrace_add_command_library(cli_shared)
headrace_add_unit(headrace_cli_shared shared FILES ${shared})
headrace_add_command_library(bench headrace_doctor)
headrace_add_unit(headrace_bench bench FOLDERS bench gdsio)
headrace_add_command_library(convert headrace_cli_shared)
headrace_add_unit(headrace_convert convert FOLDERS convert)
headrace_add_command_library(doctor headrace_cli_shared)
headrace_add_unit(headrace_doctor facts FOLDERS doctor doctor/facts doctor/live)
headrace_add_unit(headrace_doctor rules FOLDERS doctor/rules)
headrace_add_command_library(stats headrace_cli_shared)
headrace_add_unit(headrace_stats stats FOLDERS stats)
headrace_add_command_library(verify headrace_bench)
headrace_add_unit(headrace_verify verify FOLDERS verify)

add_executable(headrace_cli main.cpp) # It alone includes CLI11, and is slow to compile.
headrace_add_unit(headrace_cli commands FOLDERS . EXCEPT main.cpp ${shared})
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
target_include_directories(headrace_cli PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(headrace_cli PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(headrace_cli PRIVATE headrace_convert headrace_doctor headrace_stats headrace_verify
                                           CLI11::CLI11)

# Arguments and text need no speed, and this halves their time to compile.
foreach(part cli doctor stats)
  target_compile_options(headrace_${part} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

# `headrace completion` prints these.
foreach(shell bash fish zsh)
  file(READ shells/headrace.${shell} ${shell})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shells/headrace.${shell})
endforeach()
configure_file(shells/scripts.hpp.in shell_scripts.hpp @ONLY)

# `headrace config` looks for these from its own folder.
foreach(folder INCLUDEDIR LIBDIR)
  file(RELATIVE_PATH path "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_${folder}}")
  target_compile_definitions(headrace_cli PRIVATE HEADRACE_INSTALLED_${folder}="${path}")
endforeach()

# `headrace run` looks for this folder beside its own `bin`, in a build as in an installation.
configure_file(startup/sitecustomize.py "${PROJECT_BINARY_DIR}/share/headrace/startup/sitecustomize.py" COPYONLY)

function(headrace_install_command_data share)
  install(FILES "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/startup/sitecustomize.py"
          DESTINATION "${share}/headrace/startup")
  set(shells "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shells")
  install(FILES "${shells}/headrace.bash" DESTINATION "${share}/bash-completion/completions"
          RENAME headrace)
  install(FILES "${shells}/headrace.fish" DESTINATION "${share}/fish/vendor_completions.d")
  # Debian's zsh looks in the first under /usr/local, and in the second under /usr.
  foreach(folder site-functions vendor-completions)
    install(FILES "${shells}/headrace.zsh" DESTINATION "${share}/zsh/${folder}" RENAME _headrace)
  endforeach()
endfunction()
