cmake_minimum_required(VERSION 3.22)
include(cmake/compiler.cmake)
headrace_require_compiler()
project(
  headrace
  VERSION 0.1.0
  DESCRIPTION "Moves bytes between storage and GPU memory at the speed of the slowest link"
  LANGUAGES CXX)
headrace_check_compiler_version()

option(HEADRACE_BUILD_COMMAND "Build the headrace command" ${PROJECT_IS_TOP_LEVEL})
option(HEADRACE_INSTALL "Install the shared library, its headers and the command"
       ${PROJECT_IS_TOP_LEVEL})
option(HEADRACE_BUILD_TESTS "Build the tests, the examples and the benchmarks" OFF)
option(HEADRACE_BUILD_PYTHON "Build the Python package" OFF)
option(HEADRACE_STATIC_LIBSTDCXX "Link libstdc++ in, and export only the C interface" OFF)
option(HEADRACE_WARNINGS_AS_ERRORS "Fail the build on a warning" OFF)
set(HEADRACE_GPU_ARCHITECTURES "120;110;100;90;87;80;75;70;60;50"
    CACHE STRING "The compute capabilities to compile the built-in kernels for, newest first")
set(HEADRACE_SANITIZERS "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

if(SKBUILD)
  # `pip install --target` drops a wheel's lib. CMake and pkg-config search share too.
  set(CMAKE_INSTALL_LIBDIR share)
endif()
if(HEADRACE_BUILD_COMMAND OR HEADRACE_INSTALL)
  include(GNUInstallDirs)
endif()

include(cmake/dependencies.cmake)
include(cmake/nvidia.cmake)
include(cmake/unity.cmake)

add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow
                    -ffunction-sections $<$<BOOL:${HEADRACE_WARNINGS_AS_ERRORS}>:-Werror>)
# Without this, GCC would take a source in a unity build for a header, and say nothing.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wunused-const-variable=2>)
add_link_options(LINKER:--gc-sections)
if(HEADRACE_STATIC_LIBSTDCXX)
  # libgcc_s stays shared, since a process must have only one unwinder.
  add_link_options(-static-libstdc++)
endif()

# Before the sanitizers, which would report NVRTC's own leaks.
add_subdirectory(tools)

if(HEADRACE_SANITIZERS)
  add_compile_options(-fsanitize=${HEADRACE_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HEADRACE_SANITIZERS})
endif()

if(PROJECT_IS_TOP_LEVEL OR HEADRACE_INSTALL)
  add_subdirectory(src)
else()
  add_subdirectory(src EXCLUDE_FROM_ALL) # Only what the other project links is built.
endif()
if(HEADRACE_BUILD_COMMAND)
  add_subdirectory(cli)
endif()
if(HEADRACE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(SKBUILD)
  include(cmake/install_wheel.cmake)
elseif(HEADRACE_INSTALL)
  include(cmake/install.cmake)
endif()

if(HEADRACE_BUILD_TESTS)
  enable_language(C)
  set(CMAKE_C_STANDARD 99)
  set(CMAKE_C_EXTENSIONS OFF)
  enable_testing()
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
