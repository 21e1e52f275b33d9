# The suites that ctest runs. Each has a layer as its label, and the target test_LAYER builds what
# that layer's suites need.

find_program(HEADRACE_PYTEST pytest HINTS "${PROJECT_SOURCE_DIR}/build/venv/bin" REQUIRED)
set(fake "${PROJECT_BINARY_DIR}/fake")
set(real_cufile "${HEADRACE_CUFILE_INCLUDE}/../lib")
cmake_path(GET HEADRACE_NVRTC_LIBRARY PARENT_PATH nvrtc)

# The folders of LIBRARIES lead the library path. A suite that may use a real GPU has it alone.
function(headrace_add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "REAL_GPU" "LAYER" "GTEST;PYTEST;LIBRARIES;NEEDS;ENVIRONMENT")
  if(arg_GTEST)
    list(POP_FRONT arg_GTEST program)
    list(APPEND arg_NEEDS ${program})
    set(command gtest $<TARGET_FILE:${program}> ${arg_GTEST})
  else()
    set(command pytest "${HEADRACE_PYTEST}" -q -p no:cacheprovider ${arg_PYTEST})
    set(cost 1) # The long suites start first.
  endif()
  add_test(NAME ${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run_suite.py" ${command})

  set(variables ${sanitizer_variables} ${arg_ENVIRONMENT} "HEADRACE_BUILD=set:${PROJECT_BINARY_DIR}")
  # After a denial, botocore would ask the instance metadata service for a key.
  list(APPEND variables "AWS_EC2_METADATA_DISABLED=set:true")
  foreach(folder ${arg_LIBRARIES})
    list(APPEND variables "LD_LIBRARY_PATH=path_list_prepend:${folder}")
  endforeach()
  set_tests_properties(${name} PROPERTIES LABELS ${arg_LAYER} SKIP_RETURN_CODE 77 TIMEOUT 1200
                                          COST "${cost}" ENVIRONMENT_MODIFICATION "${variables}")
  if(arg_REAL_GPU)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()

  if(NOT TARGET test_${arg_LAYER})
    add_custom_target(test_${arg_LAYER})
    file(APPEND "${CMAKE_CURRENT_BINARY_DIR}/layers.txt" "${arg_LAYER}\n")
  endif()
  add_dependencies(test_${arg_LAYER} fake_cuda fake_cufile ${arg_NEEDS})
endfunction()
file(REMOVE "${CMAKE_CURRENT_BINARY_DIR}/layers.txt")

if(HEADRACE_SANITIZERS)
  set(sanitizer_variables
      HEADRACE_SEEDS=set:6 RC_PARAMS=set:max_success=10
      ASAN_OPTIONS=set:exitcode=99 UBSAN_OPTIONS=set:exitcode=99 # The command's own failures give 1.
      "TSAN_OPTIONS=set:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/tsan_suppressions.txt")
endif()
if(HEADRACE_SANITIZERS STREQUAL "thread")
  list(REMOVE_ITEM layers base codec platform) # Their tests have no threads that share data.
  # ThreadSanitizer cannot follow a child that starts threads after a fork, and its own page faults
  # hide the huge pages that FewThreads needs. The sweeps over offsets, sizes and failing calls take it
  # minutes, and order their threads as the other tests do. Plans and schedules have no threads.
  set(transfer_skips *Forked* FewThreads.* *AnyOffset* *AnyLength* *Checksum* *Million* *Strided* Plan.*)
  set(tensors_skips *Forked* *AtAny* *ChangeOfFormat* *OddAddress* *MovesTheStoredBytes* *ItsScratch)
  foreach(layer transfer tensors)
    list(JOIN ${layer}_skips : skips)
    set(${layer}_filter --gtest_filter=-${skips})
  endforeach()
  set(compute_filter --gtest_filter=-MatmulSchedule.*)
endif()

set(gpu_required HEADRACE_REQUIRE_GPU=set:1) # So a fake driver that does not load is a failure.
foreach(layer ${layers})
  headrace_add_suite(${layer}_on_fake_gpu LAYER ${layer} GTEST headrace_${layer}_tests ${${layer}_filter}
                     ENVIRONMENT ${gpu_required} LIBRARIES "${nvrtc}" "${fake}/cufile" "${fake}/cuda")
  # This runs on whatever the machine has. With no GPU, it skips all that needs one.
  if(NOT HEADRACE_SANITIZERS)
    headrace_add_suite(${layer}_on_this_machine LAYER ${layer} GTEST headrace_${layer}_tests
                       LIBRARIES "${real_cufile}" REAL_GPU)
  endif()
endforeach()

set(programs "${CMAKE_CURRENT_SOURCE_DIR}/programs")
set(python "${CMAKE_CURRENT_SOURCE_DIR}/python")
set(python_path "PYTHONPATH=set:${PROJECT_BINARY_DIR}/python")
if(TARGET headrace_mpi_tests)
  set(mpi_tests headrace_mpi_tests)
  set(mpi_example work_on_ranks)
  set(mpi_library headrace_mpi_shared)
endif()

if(NOT HEADRACE_SANITIZERS)
  headrace_add_suite(mock_cufile_on_real_gpu LAYER transfer LIBRARIES "${fake}/cufile" REAL_GPU
                     GTEST headrace_transfer_tests --gtest_filter=StandIn*)
  headrace_add_suite(cluster LAYER cluster PYTEST "${programs}/test_mpi.py" REAL_GPU
                     NEEDS headrace_cli ${mpi_tests} ${mpi_example})
  headrace_add_suite(programs LAYER programs REAL_GPU
                     PYTEST "${programs}" --ignore "${programs}/test_mpi.py"
                     NEEDS headrace_benchmarks headrace_cli headrace_examples headrace_python
                           headers_alone headrace_shared ${mpi_library})
  headrace_add_suite(docs LAYER docs PYTEST "${CMAKE_CURRENT_SOURCE_DIR}/docs" REAL_GPU
                     NEEDS headrace_cli headrace_python headrace_shared ${mpi_library})
  # These import transformers or start ranks, and take half the time. So they run beside the others.
  set(integrations benchmarks drop_in_transformers examples offload* patch* sharded* vllm*)
  list(TRANSFORM integrations REPLACE ".+" "${python}/test_\\0.py")
  file(GLOB integrations CONFIGURE_DEPENDS ${integrations})
  list(TRANSFORM integrations PREPEND --ignore= OUTPUT_VARIABLE no_integrations)
  set(on_fake_gpu LAYER python LIBRARIES "${fake}/cuda" NEEDS headrace_cli headrace_python
                  ENVIRONMENT ${python_path} ${gpu_required} PYTEST -m "not real_gpu")
  headrace_add_suite(integrations_on_fake_gpu ${on_fake_gpu} ${integrations})
  headrace_add_suite(python_on_fake_gpu ${on_fake_gpu} "${python}" ${no_integrations})
  headrace_add_suite(python_on_real_gpu LAYER python LIBRARIES "${real_cufile}" ENVIRONMENT ${python_path}
                     PYTEST "${python}" -m "gpu or real_gpu" REAL_GPU)
elseif(HEADRACE_SANITIZERS MATCHES address AND TARGET headrace_python)
  # Open MPI and Python keep memory until the process ends, which LeakSanitizer would report.
  set(no_leak_check ASAN_OPTIONS=path_list_append:detect_leaks=0)
  headrace_add_suite(cluster LAYER cluster PYTEST "${programs}/test_mpi.py" -k "suite and fake and 2"
                     ENVIRONMENT ${no_leak_check} NEEDS ${mpi_tests})

  set(tests command completion compress convert doctor doctor_files doctor_output doctor_rules gdsio
            matmul_command models stats verify)
  list(TRANSFORM tests REPLACE ".+" "${programs}/test_\\0.py")
  headrace_add_suite(programs LAYER programs PYTEST ${tests} -m "not unsanitized" NEEDS headrace_cli)

  # ASan must be the first library in Python's process, and must find libstdc++ there to see throws.
  foreach(library asan stdc++)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=lib${library}.so
                    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    list(APPEND preload "LD_PRELOAD=path_list_append:${path}")
  endforeach()
  set(tests array bad_files checksums chunks errors file into iter_tensors launch load matmul module
            numpy_files overflow own_streams quick_readers remote save save_async slices streams timeit
            transfer zarr_and_hdf5)
  list(TRANSFORM tests REPLACE ".+" "${python}/test_\\0.py")
  headrace_add_suite(python_on_fake_gpu LAYER python LIBRARIES "${nvrtc}" "${fake}/cuda"
                     ENVIRONMENT ${python_path} ${gpu_required} ${preload} ${no_leak_check}
                     PYTEST ${tests} -m "not real_gpu and not unsanitized"
                            --capture=sys # Or a sanitizer's report would end with the process, unseen.
                     NEEDS headrace_python)
endif()
