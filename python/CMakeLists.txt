include(../cmake/python.cmake)

# The project's warnings are not for nanobind's own sources.
get_directory_property(options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(headrace_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN headrace)
target_compile_options(headrace_python PRIVATE ${options})
set(launching bindings/kernels.cpp bindings/launch_arguments.cpp)
headrace_add_unit(headrace_python bindings FOLDERS bindings EXCEPT ${launching})

# nanobind optimises the module for size, which a kernel's launch would pay for.
add_library(headrace_python_launching OBJECT)
headrace_add_unit(headrace_python_launching launching FILES ${launching})
get_target_property(nanobind_library headrace_python LINK_LIBRARIES)
target_compile_definitions(headrace_python_launching
                           PRIVATE $<TARGET_PROPERTY:headrace_python,COMPILE_DEFINITIONS>)
target_compile_options(headrace_python_launching
                       PRIVATE $<TARGET_PROPERTY:headrace_python,COMPILE_OPTIONS> $<$<CONFIG:Release>:-O2>)
target_include_directories(headrace_python_launching SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(headrace_python_launching PRIVATE ${nanobind_library} headrace_internal)
target_sources(headrace_python PRIVATE $<TARGET_OBJECTS:headrace_python_launching>)

target_link_libraries(headrace_python PRIVATE headrace headrace_internal)
target_compile_definitions(headrace_python PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(headrace_python PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(headrace_python PROPERTIES LINK_DEPENDS "${exports}")
set(package "${CMAKE_CURRENT_BINARY_DIR}/headrace")
set_target_properties(headrace_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")

# The module's types, for type checkers. Python cannot import a sanitized module by itself.
if(NOT HEADRACE_SANITIZERS)
  add_custom_command(TARGET headrace_python POST_BUILD
                     COMMAND "${Python_EXECUTABLE}" -m nanobind.stubgen -q -i "${package}" -m _core
                     BYPRODUCTS "${package}/_core.pyi")
endif()

if(NOT SKBUILD)
  # Links to the sources, so that this folder can go on PYTHONPATH. Dangling ones are removed.
  file(MAKE_DIRECTORY "${package}")
  file(GLOB links "${package}/*")
  foreach(link ${links})
    if(NOT EXISTS "${link}")
      file(REMOVE "${link}")
    endif()
  endforeach()
  file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/headrace" CONFIGURE_DEPENDS headrace/*)
  list(REMOVE_ITEM sources __pycache__)
  foreach(source ${sources})
    file(RELATIVE_PATH target "${package}" "${CMAKE_CURRENT_SOURCE_DIR}/headrace/${source}")
    file(CREATE_LINK "${target}" "${package}/${source}" SYMBOLIC)
  endforeach()
  # The NVRTC that scripts/setup fetched. It stays off sys.path, where PyTorch would find it too.
  file(RELATIVE_PATH target "${package}" "${PROJECT_SOURCE_DIR}/build/nvidia/nvidia")
  file(CREATE_LINK "${target}" "${package}/nvidia" SYMBOLIC)
endif()
