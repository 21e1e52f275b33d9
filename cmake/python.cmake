# Python's headers and nanobind.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Debian's Python comes without its headers.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
  OUTPUT_VARIABLE python_include)
if(NOT EXISTS "${python_include}/Python.h")
  set(python "python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  headrace_fetch(folder lib${python}-dev 3)
  # The common pyconfig.h only forwards to this one, by a path that holds in /usr alone.
  file(COPY_FILE "${folder}/include/${CMAKE_LIBRARY_ARCHITECTURE}/${python}/pyconfig.h"
       "${folder}/include/${python}/pyconfig.h" ONLY_IF_DIFFERENT)
  set(Python_INCLUDE_DIR "${folder}/include/${python}")
endif()

# From Python 3.12 on, one module serves all later versions.
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
  set(stable_abi OPTIONAL_COMPONENTS Development.SABIModule)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${stable_abi})

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
