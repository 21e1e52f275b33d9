find_package(GTest 1.12 REQUIRED)
find_package(rapidcheck REQUIRED)

# Each in a folder of its own, so that a run can put either or both on its library path.
function(headrace_add_fake name soversion)
  add_library(fake_${name} SHARED ${ARGN})
  target_include_directories(fake_${name} PRIVATE . ../src)
  target_link_libraries(fake_${name} PRIVATE headrace_nvidia_headers Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(
    fake_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion}
                            LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/fake/${name}")
endfunction()

headrace_add_fake(cuda 1 fake/gdsio_calls.cpp fake/kernels.cpp fake/memory.cpp fake/modules.cpp
                  fake/state.cpp fake/streams.cpp fake/test_twins.cpp)
headrace_add_fake(cufile 0 fake/cufile.cpp)

# A library of that name without its functions. It hides the real cuFile, which hangs on the fake.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/fake/no_cufile")
file(CREATE_LINK ../cuda/libcuda.so.1 "${PROJECT_BINARY_DIR}/fake/no_cufile/libcufile.so.0" SYMBOLIC)

# The stand-in for cuBLAS runs on the fake driver's streams, so it is that library by another name.
target_sources(fake_cuda PRIVATE fake/cublas.cpp)
add_custom_command(TARGET fake_cuda POST_BUILD COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1
                                                       "$<TARGET_FILE_DIR:fake_cuda>/libcublas.so.12")

add_executable(
  headrace_tests
  base/base_test.cpp
  base/library_search_test.cpp
  bench/workload_test.cpp
  compute/chunks_test.cpp
  compute/kernels_test.cpp
  compute/matmul_plan_test.cpp
  compute/matmul_test.cpp
  compute/writer_test.cpp
  cuda/memory_test.cpp
  main.cpp
  monitor/monitor_test.cpp
  platform/platform_test.cpp
  storage/remote_test.cpp
  storage/storage_test.cpp
  tensors/background_test.cpp
  tensors/devices_test.cpp
  tensors/formats_test.cpp
  tensors/load_test.cpp
  tensors/save_test.cpp
  transfer/engine_test.cpp
  transfer/extents_test.cpp
  transfer/fault_test.cpp
  transfer/few_threads_test.cpp
  transfer/gds_test.cpp
  transfer/long_read_test.cpp
  transfer/plan_test.cpp
  transfer/process_test.cpp
  transfer/read_test.cpp
  transfer/routes_test.cpp
  transfer/stream_test.cpp
  transfer/write_test.cpp
  verify/verify_test.cpp)
add_dependencies(headrace_tests fake_cuda fake_cufile)
target_link_libraries(headrace_tests PRIVATE test_support)
target_link_libraries(headrace_tests PRIVATE headrace_bench headrace_monitor headrace_verify)

add_library(test_support OBJECT support/checks.cpp support/files.cpp support/gpu.cpp
                                support/io_faults.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC headrace headrace_internal GTest::gtest rapidcheck)
target_compile_options(test_support PUBLIC -O1)
if(HEADRACE_SANITIZERS)
  target_precompile_headers(test_support PUBLIC <gtest/gtest.h>)
endif()
foreach(call fallocate fdatasync fsync io_uring_queue_init io_uring_submit_and_wait pread
             process_vm_readv process_vm_writev pwrite)
  target_link_options(test_support PUBLIC LINKER:--wrap=${call})
endforeach()

# C uses the default engine, whose threads stay. The other tests would count them as leaks.
add_executable(headrace_c_tests c/api_test.cpp c/contract_test.cpp main.cpp)
target_link_libraries(headrace_c_tests PRIVATE test_support)
add_dependencies(headrace_tests headrace_c_tests)

# programs/test_mpi.py starts it.
if(TARGET headrace::mpi)
  add_executable(headrace_mpi_tests cluster/load_test.cpp cluster/matmul_test.cpp
                                    cluster/save_test.cpp cluster/world.cpp)
  add_dependencies(headrace_mpi_tests fake_cuda)
  target_link_libraries(headrace_mpi_tests PRIVATE test_support headrace::mpi)
endif()

add_subdirectory(fuzz)

# Each public header must compile alone, with nothing but the standard library.
file(GLOB headers RELATIVE "${PROJECT_SOURCE_DIR}/include" CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/headrace/*")
foreach(header ${headers})
  file(CONFIGURE OUTPUT "${header}.cpp" CONTENT "#include <${header}>\n")
  list(APPEND header_sources "${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp")
endforeach()
add_library(headers_alone OBJECT ${header_sources})
target_include_directories(headers_alone PRIVATE ../include)

set(fake "${PROJECT_BINARY_DIR}/fake")
function(headrace_add_suite name library_path)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT_MODIFICATION
                                          "LD_LIBRARY_PATH=path_list_prepend:${library_path}")
endfunction()

if(HEADRACE_SANITIZERS STREQUAL "thread")
  # ThreadSanitizer cannot follow a child that starts threads after a fork. The sweeps over offsets
  # and sizes take it minutes, and order their threads as the other tests do.
  set(filter --gtest_filter=-*Forked*:*AnyOffset*:*Checksum*:*Million*:*PinnedIsPicked*:*Strided*)
endif()
headrace_add_suite(fake_gpu "${fake}/cuda:${fake}/cufile" headrace_tests ${filter})
# A sanitizer's build has no NVRTC beside it.
cmake_path(GET HEADRACE_NVRTC_LIBRARY PARENT_PATH nvrtc)
headrace_add_suite(c_on_fake_gpu "${fake}/cuda:${nvrtc}" headrace_c_tests)

if(HEADRACE_SANITIZERS)
  set_tests_properties(fake_gpu c_on_fake_gpu PROPERTIES ENVIRONMENT
    "HEADRACE_SEEDS=6;RC_PARAMS=max_success=10;TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan_suppressions.txt")
else()
  # Whatever this machine has: with no GPU, these skip all that needs one.
  headrace_add_suite(real_gpu "${HEADRACE_CUFILE_INCLUDE}/../lib" headrace_tests)
  headrace_add_suite(c_on_real_gpu "${HEADRACE_CUFILE_INCLUDE}/../lib" headrace_c_tests)
  headrace_add_suite(real_gpu_with_stand_in_cufile "${fake}/cufile" headrace_tests
                     --gtest_filter=StandIn*)

  find_program(HEADRACE_PYTEST pytest HINTS "${PROJECT_SOURCE_DIR}/build/venv/bin" REQUIRED)
  add_test(NAME programs COMMAND "${HEADRACE_PYTEST}" -q -p no:cacheprovider
                                 "${CMAKE_CURRENT_SOURCE_DIR}/programs")
  set_tests_properties(programs PROPERTIES ENVIRONMENT "HEADRACE_BUILD=${PROJECT_BINARY_DIR}")

  set(python_tests "${HEADRACE_PYTEST}" -q -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}/python")
  headrace_add_suite(python_on_fake_gpu "${fake}/cuda" ${python_tests} -m "not real_gpu")
  headrace_add_suite(python_on_real_gpu "${HEADRACE_CUFILE_INCLUDE}/../lib" ${python_tests}
                     -m "gpu or real_gpu")
  set_tests_properties(python_on_fake_gpu python_on_real_gpu
                       PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endif()
