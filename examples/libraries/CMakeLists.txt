# Thrust needs nvcc, which nothing else does. It is compiled for nvcc's default architecture, with
# PTX for later ones, unless CMAKE_CUDA_ARCHITECTURES names others.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  return() # It has no C++20.
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know nvcc's flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# The project's warnings are not for nvcc.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
headrace_add_example(thrust_scan thrust_scan.cu headrace::headrace)
set_target_properties(thrust_scan PROPERTIES CUDA_STANDARD 20)
