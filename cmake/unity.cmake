# Unity builds. Most sources are short, so parsing their headers costs more than compiling them.

# Adds the .cpp files of some folders to a target, as one translation unit called `unit`. A name in
# an unnamed namespace must therefore be unique within the unit.
function(headrace_add_unit target unit)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "FOLDERS;FILES;EXCEPT")
  set(sources ${arg_FILES})
  foreach(folder ${arg_FOLDERS})
    file(GLOB found RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS "${folder}/*.cpp")
    list(APPEND sources ${found})
  endforeach()
  list(REMOVE_ITEM sources ${arg_EXCEPT} "")
  target_sources(${target} PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${unit})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, whose types should not be in an unnamed namespace.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
