# What code behind the public headers needs.
add_library(headrace_internal INTERFACE)
target_include_directories(headrace_internal INTERFACE . ../include)
target_link_libraries(headrace_internal INTERFACE headrace_fmt headrace_nvidia_headers headrace_uring
                                                  headrace_zlib Threads::Threads ${CMAKE_DL_LIBS})

add_custom_command(
  OUTPUT kernel_images.cpp
  COMMAND compile_kernels "${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels/built_in.cu"
          "${CMAKE_CURRENT_SOURCE_DIR}" kernel_images.cpp ${HEADRACE_GPU_ARCHITECTURES}
  DEPENDS compile_kernels
          base/crc_polynomial.hpp
          codec/block.hpp
          codec/decoder.hpp
          codec/encoder.hpp
          codec/layout.hpp
          codec/planes.hpp
          codec/statistics.hpp
          cuda/kernels/block_threads.cuh
          cuda/kernels/built_in.cu
          cuda/kernels/codec.cuh
          cuda/kernels/convert.cuh
          cuda/kernels/crc.cuh
          cuda/kernels/number.hpp
          cuda/kernels/parameters.hpp
          cuda/kernels/repack.cuh
  COMMENT "Compiling the built-in kernels")

# The layers that the GDS probe is built from too.
add_library(headrace_lower OBJECT "${CMAKE_CURRENT_BINARY_DIR}/kernel_images.cpp")
headrace_add_unit(headrace_lower base FOLDERS base)
headrace_add_unit(headrace_lower codec FOLDERS codec)
headrace_add_unit(headrace_lower cuda FOLDERS cuda)
target_link_libraries(headrace_lower PUBLIC headrace_internal)

add_executable(headrace_gds_probe transfer/gds/probe_main.cpp)
target_link_libraries(headrace_gds_probe PRIVATE headrace_lower)
target_link_options(headrace_gds_probe PRIVATE -s)
set_target_properties(headrace_gds_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                    "${CMAKE_CURRENT_BINARY_DIR}")
set(probe "${CMAKE_CURRENT_BINARY_DIR}/headrace_gds_probe")
set_source_files_properties(
  transfer/gds/probe_image.cpp PROPERTIES COMPILE_DEFINITIONS "HEADRACE_GDS_PROBE=\"${probe}\""
                                                 OBJECT_DEPENDS "${probe}")

add_library(headrace STATIC $<TARGET_OBJECTS:headrace_lower> transfer/gds/probe_image.cpp)
headrace_add_unit(headrace storage FOLDERS platform storage storage/local)
headrace_add_unit(headrace remote FOLDERS storage/remote)
headrace_add_unit(headrace transfer FOLDERS transfer transfer/job transfer/plan transfer/request)
headrace_add_unit(headrace routes FOLDERS transfer/counters transfer/gds transfer/routes transfer/run
                  EXCEPT transfer/gds/probe_image.cpp transfer/gds/probe_main.cpp)
headrace_add_unit(headrace load FOLDERS tensors tensors/catalog tensors/load)
headrace_add_unit(headrace save FOLDERS tensors/save)
headrace_add_unit(headrace formats FOLDERS tensors/formats tensors/formats/hrz tensors/formats/pytorch)
headrace_add_unit(headrace arrays FOLDERS arrays arrays/blocks)
headrace_add_unit(headrace compute FOLDERS compute compute/matmul)
headrace_add_unit(headrace kernels FOLDERS compute/kernels)
headrace_add_unit(headrace cluster FOLDERS cluster EXCEPT cluster/mpi.cpp)
headrace_add_unit(headrace c FOLDERS c)
add_library(headrace::headrace ALIAS headrace)
add_dependencies(headrace headrace_gds_probe)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC ../include)
target_link_libraries(headrace PRIVATE headrace_internal headrace_curl nlohmann_json::nlohmann_json)

# Optional, and the only code that knows MPI. It uses the C interface.
set(MPI_CXX_SKIP_MPICXX ON)
if(NOT SKBUILD)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  add_library(headrace_mpi STATIC cluster/mpi.cpp)
  add_library(headrace::mpi ALIAS headrace_mpi)
  target_link_libraries(headrace_mpi PUBLIC headrace MPI::MPI_CXX PRIVATE headrace_internal)
endif()

# The same objects as a shared library. Before 1.0, each minor version has an ABI of its own.
set(parts headrace headrace_lower)
add_library(headrace_shared SHARED)
add_library(headrace::shared ALIAS headrace_shared)
foreach(part ${parts})
  target_sources(headrace_shared PRIVATE $<TARGET_OBJECTS:${part}>)
  # Calls inside the library stay direct, and may be inlined.
  target_compile_options(${part} PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
endforeach()
add_dependencies(headrace_shared headrace)
if(HEADRACE_STATIC_LIBSTDCXX)
  # Exceptions and the standard library's objects cannot safely pass between two copies of it.
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports_c.map")
else()
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_compile_features(headrace_shared PUBLIC cxx_std_20)
endif()
set_target_properties(
  headrace_shared
  PROPERTIES OUTPUT_NAME headrace
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
             LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
             LINK_DEPENDS "${exports}")
target_include_directories(headrace_shared PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(headrace_shared PRIVATE headrace_internal)
# Its threads and its exit handler outlast a dlclose.
target_link_options(headrace_shared PRIVATE "LINKER:--version-script=${exports}"
                    LINKER:-Bsymbolic-functions LINKER:-z,nodelete)

# What is installed as headrace::mpi.
if(TARGET headrace_mpi)
  add_library(headrace_mpi_shared SHARED $<TARGET_OBJECTS:headrace_mpi>)
  add_dependencies(headrace_mpi_shared headrace_mpi)
  get_target_property(soversion headrace_shared SOVERSION)
  set_target_properties(
    headrace_mpi_shared
    PROPERTIES OUTPUT_NAME headrace_mpi
               VERSION ${PROJECT_VERSION}
               SOVERSION ${soversion}
               LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
               INSTALL_RPATH $ORIGIN
               INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(headrace_mpi_shared PUBLIC headrace_shared MPI::MPI_CXX PRIVATE headrace_fmt)
  target_link_options(headrace_mpi_shared PRIVATE "LINKER:--version-script=${exports}"
                      LINKER:--no-undefined)
endif()
