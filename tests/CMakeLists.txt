find_package(GTest 1.12 REQUIRED)
find_package(rapidcheck REQUIRED)

# Each in a folder of its own, so that a run can put any of them on its library path.
function(headrace_add_fake name library soversion)
  add_library(fake_${name} SHARED ${ARGN})
  target_include_directories(fake_${name} PRIVATE . ../src)
  target_link_libraries(fake_${name} PRIVATE headrace_nvidia_headers Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(
    fake_${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${soversion}
                            LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/fake/${name}")
endfunction()

headrace_add_fake(cuda cuda 1)
headrace_add_unit(fake_cuda cuda FOLDERS fake EXCEPT fake/cufile.cpp)
headrace_add_fake(cufile cufile 0 fake/cufile.cpp)
headrace_add_fake(cufile_1_14 cufile 0 fake/cufile.cpp)
target_compile_definitions(fake_cufile_1_14 PRIVATE HEADRACE_WITHOUT_STATISTICS)
add_dependencies(fake_cufile fake_cufile_1_14)

# A library of that name without its functions. It hides the real cuFile, which hangs on the fake.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/fake/no_cufile")
file(CREATE_LINK ../cuda/libcuda.so.1 "${PROJECT_BINARY_DIR}/fake/no_cufile/libcufile.so.0" SYMBOLIC)

# The stand-in for cuBLAS runs on the fake driver's streams, so it is that library by another name.
add_custom_command(TARGET fake_cuda POST_BUILD COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1
                                                       "$<TARGET_FILE_DIR:fake_cuda>/libcublas.so.12")

add_library(test_support OBJECT)
headrace_add_unit(test_support support FOLDERS support)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC headrace headrace_internal GTest::gtest rapidcheck)
target_compile_options(test_support PUBLIC $<$<CONFIG:Release>:-O1>)
foreach(call fallocate fdatasync fsync io_uring_queue_init io_uring_submit_and_wait pread
             process_vm_readv process_vm_writev pwrite)
  target_link_options(test_support PUBLIC LINKER:--wrap=${call})
endforeach()
add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PRIVATE GTest::gtest)

# Each layer's tests are a program of their own, so that a change rebuilds and runs only those.
set(layers base codec platform cuda storage transfer tensors arrays compute c bench stats verify)
foreach(layer ${layers})
  add_executable(headrace_${layer}_tests)
  headrace_add_unit(headrace_${layer}_tests tests FOLDERS ${layer})
  target_link_libraries(headrace_${layer}_tests PRIVATE test_main test_support)
  if(TARGET headrace_${layer})
    target_link_libraries(headrace_${layer}_tests PRIVATE headrace_${layer})
  endif()
endforeach()

# programs/test_mpi.py starts it.
if(TARGET headrace::mpi)
  add_executable(headrace_mpi_tests)
  headrace_add_unit(headrace_mpi_tests tests FOLDERS cluster)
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

include(suites.cmake)
