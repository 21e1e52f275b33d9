# NVIDIA's headers, and NVRTC for the built-in kernels. They come from NVIDIA's Python packages,
# which are pip's build requirements or what scripts/setup puts under build/nvidia, or else from an
# installed toolkit. No NVIDIA library is linked into Headrace.

set(toolkits ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)

# The environment that pip installs into leads CMAKE_PREFIX_PATH, and may hold other versions, such
# as PyTorch's. Only Python's own search path is limited to the build requirements.
set(python_path "")
if(SKBUILD)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
  # A build folder that is kept outlives pip's build environment.
  foreach(name CUDA_INCLUDE CUFILE_INCLUDE NVTX_INCLUDE NVRTC_INCLUDE NVRTC_LIBRARY)
    if(NOT EXISTS "${HEADRACE_${name}}")
      unset(HEADRACE_${name} CACHE)
    endif()
  endforeach()
endif()

add_library(headrace_nvidia_headers INTERFACE)

function(headrace_find_header variable header package)
  list(PREPEND CMAKE_PREFIX_PATH ${python_path})
  find_path(${variable} ${header} PATHS ${toolkits} PATH_SUFFIXES nvidia/${package}/include include)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. Run scripts/build, or install the Python "
                        "packages of scripts/requirements/nvidia.txt and put their folder on "
                        "CMAKE_PREFIX_PATH.")
  endif()
  target_include_directories(headrace_nvidia_headers SYSTEM INTERFACE "${${variable}}")
endfunction()

headrace_find_header(HEADRACE_CUDA_INCLUDE cuda.h cuda_runtime)
headrace_find_header(HEADRACE_CUFILE_INCLUDE cufile.h cu13)
headrace_find_header(HEADRACE_NVTX_INCLUDE nvtx3/nvToolsExt.h nvtx)
headrace_find_header(HEADRACE_NVRTC_INCLUDE nvrtc.h cuda_nvrtc)

# The one beside its header.
find_library(
  HEADRACE_NVRTC_LIBRARY REQUIRED
  NAMES libnvrtc.so.12 nvrtc NAMES_PER_DIR
  HINTS "${HEADRACE_NVRTC_INCLUDE}/.."
  PATH_SUFFIXES lib lib64
  NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH)

# An RPATH, unlike a RUNPATH, wins over another NVRTC on LD_LIBRARY_PATH.
add_library(headrace_nvrtc INTERFACE)
target_link_libraries(headrace_nvrtc INTERFACE headrace_nvidia_headers "${HEADRACE_NVRTC_LIBRARY}")
target_link_options(headrace_nvrtc INTERFACE LINKER:--disable-new-dtags)
