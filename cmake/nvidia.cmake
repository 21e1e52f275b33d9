# NVIDIA's headers, and NVRTC for the built-in kernels. They come from the Python packages that
# scripts/setup puts under build/nvidia, or else from an installed toolkit. No NVIDIA library is
# linked into Headrace.

set(toolkits ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)

add_library(headrace_nvidia_headers INTERFACE)

function(headrace_find_header variable header package)
  find_path(${variable} ${header} PATHS ${toolkits} PATH_SUFFIXES nvidia/${package}/include include)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. scripts/build fetches it.")
  endif()
  target_include_directories(headrace_nvidia_headers SYSTEM INTERFACE "${${variable}}")
endfunction()

headrace_find_header(HEADRACE_CUDA_INCLUDE cuda.h cuda_runtime)
headrace_find_header(HEADRACE_CUFILE_INCLUDE cufile.h cu13)
headrace_find_header(HEADRACE_NVTX_INCLUDE nvtx3/nvToolsExt.h nvtx)
headrace_find_header(HEADRACE_NVRTC_INCLUDE nvrtc.h cuda_nvrtc)

find_library(
  HEADRACE_NVRTC_LIBRARY REQUIRED
  NAMES libnvrtc.so.12 nvrtc
  HINTS "${HEADRACE_NVRTC_INCLUDE}/.."
  PATH_SUFFIXES lib lib64)
