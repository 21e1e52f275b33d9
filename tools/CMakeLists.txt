add_executable(compile_kernels compile_kernels.cpp)
target_link_libraries(compile_kernels PRIVATE headrace_nvrtc headrace_fmt)
set_target_properties(compile_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                 "${CMAKE_CURRENT_BINARY_DIR}")
