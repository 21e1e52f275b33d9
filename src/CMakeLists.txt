# What code behind the public headers needs.
add_library(headrace_internal INTERFACE)
target_include_directories(headrace_internal INTERFACE . ../include)
target_link_libraries(headrace_internal INTERFACE headrace_fmt headrace_nvidia_headers headrace_uring
                                                  headrace_zlib Threads::Threads ${CMAKE_DL_LIBS})

# Parsing the standard library is much of a lightly optimised build. The others prove the includes.
if(HEADRACE_SANITIZERS)
  set(common algorithm array atomic chrono condition_variable deque filesystem fmt/core.h functional map
             memory mutex optional span string thread unordered_map vector)
  list(TRANSFORM common REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
  target_precompile_headers(headrace_internal INTERFACE ${common})
endif()

add_custom_command(
  OUTPUT kernel_images.cpp
  COMMAND compile_kernels "${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels/built_in.cu"
          "${CMAKE_CURRENT_SOURCE_DIR}" kernel_images.cpp
  DEPENDS compile_kernels
          base/crc_polynomial.hpp
          cuda/kernels/built_in.cu
          cuda/kernels/convert.cuh
          cuda/kernels/crc.cuh
          cuda/kernels/number.hpp
          cuda/kernels/parameters.hpp
          cuda/kernels/repack.cuh
  COMMENT "Compiling the built-in kernels")

# The layers that the GDS probe is built from too.
add_library(
  headrace_lower OBJECT
  base/child_process.cpp
  base/crc.cpp
  base/error.cpp
  base/library_search.cpp
  base/mapping.cpp
  base/process_id.cpp
  base/shared_library.cpp
  base/size.cpp
  base/system_error.cpp
  base/text.cpp
  base/thread.cpp
  base/url.cpp
  cuda/allocation.cpp
  cuda/buffer.cpp
  cuda/context.cpp
  cuda/crc_batch.cpp
  cuda/cufile.cpp
  cuda/device.cpp
  cuda/driver.cpp
  cuda/kernels.cpp
  cuda/memory.cpp
  cuda/ordering.cpp
  cuda/stream.cpp
  "${CMAKE_CURRENT_BINARY_DIR}/kernel_images.cpp")
target_link_libraries(headrace_lower PUBLIC headrace_internal)

add_executable(headrace_gds_probe transfer/routes/gds_probe_main.cpp)
target_link_libraries(headrace_gds_probe PRIVATE headrace_lower)
target_link_options(headrace_gds_probe PRIVATE -s)
set_target_properties(headrace_gds_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                    "${CMAKE_CURRENT_BINARY_DIR}")
set(probe "${CMAKE_CURRENT_BINARY_DIR}/headrace_gds_probe")
set_source_files_properties(
  transfer/routes/gds_probe.cpp PROPERTIES COMPILE_DEFINITIONS "HEADRACE_GDS_PROBE=\"${probe}\""
                                           OBJECT_DEPENDS "${probe}")

# The parsers, which the fuzzers are built from too.
add_library(
  headrace_formats OBJECT
  tensors/dtype_table.cpp
  tensors/formats/entry.cpp
  tensors/formats/identify.cpp
  tensors/formats/json.cpp
  tensors/formats/npy.cpp
  tensors/formats/python_literal.cpp
  tensors/formats/safetensors_read.cpp
  tensors/formats/safetensors_write.cpp
  tensors/formats/shard_index.cpp
  tensors/formats/zip_read.cpp
  tensors/formats/zip_write.cpp)
target_link_libraries(headrace_formats PUBLIC headrace_internal PRIVATE nlohmann_json::nlohmann_json)

add_library(
  headrace STATIC
  $<TARGET_OBJECTS:headrace_formats>
  $<TARGET_OBJECTS:headrace_lower>
  compute/matmul/cublas.cpp
  compute/matmul/footprint.cpp
  compute/matmul/limit.cpp
  compute/matmul/matmul.cpp
  compute/matmul/openblas.cpp
  compute/matmul/pipeline.cpp
  compute/matmul/processor.cpp
  compute/matmul/schedule.cpp
  compute/matmul/shortcut.cpp
  compute/matmul/spread.cpp
  compute/matmul/stored_matrix.cpp
  compute/matmul/tiling.cpp
  c/call.cpp
  c/errors.cpp
  c/files.cpp
  c/kernels.cpp
  c/memory.cpp
  c/models.cpp
  c/streams.cpp
  c/transfers.cpp
  cluster/agreement.cpp
  cluster/division.cpp
  cluster/exchange.cpp
  cluster/load.cpp
  cluster/matmul.cpp
  cluster/open.cpp
  cluster/save.cpp
  cluster/shared_result.cpp
  cluster/shared_tensors.cpp
  compute/chunks.cpp
  compute/recycler.cpp
  compute/row_cuts.cpp
  compute/row_file.cpp
  compute/stored_rows.cpp
  compute/writer.cpp
  compute/kernels/compiler.cpp
  compute/kernels/contents.cpp
  compute/kernels/cubin.cpp
  compute/kernels/diagnosis.cpp
  compute/kernels/disk_cache.cpp
  compute/kernels/function.cpp
  compute/kernels/geometry.cpp
  compute/kernels/headers.cpp
  compute/kernels/image.cpp
  compute/kernels/module.cpp
  compute/kernels/nvrtc.cpp
  compute/kernels/packing.cpp
  compute/kernels/ptx.cpp
  compute/kernels/signature.cpp
  compute/timeit.cpp
  compute/timing.cpp
  cuda/copier.cpp
  cuda/last_use.cpp
  cuda/peers.cpp
  platform/gds_support.cpp
  platform/limits.cpp
  platform/mappings.cpp
  platform/plain_json.cpp
  platform/system_files.cpp
  platform/topology.cpp
  storage/blocks.cpp
  storage/file_system.cpp
  storage/inflated_source.cpp
  storage/kernel_copy.cpp
  storage/local_file.cpp
  storage/local_read.cpp
  storage/local_write.cpp
  storage/locked_folder.cpp
  storage/memory_source.cpp
  storage/open_file.cpp
  storage/page_cache.cpp
  storage/read_queue.cpp
  storage/remote/aws.cpp
  storage/remote/curl.cpp
  storage/remote/download.cpp
  storage/remote/endpoint.cpp
  storage/remote/interruption.cpp
  storage/remote/line.cpp
  storage/remote/opening.cpp
  storage/remote/range_read.cpp
  storage/remote/reply.cpp
  storage/remote/session.cpp
  storage/remote/variables.cpp
  storage/remote_file.cpp
  storage/replacement.cpp
  tensors/background_saves.cpp
  tensors/catalog.cpp
  tensors/folder_save.cpp
  tensors/host_conversion.cpp
  tensors/indexing.cpp
  tensors/listing.cpp
  tensors/load_copies.cpp
  tensors/load_originals.cpp
  tensors/load_plan.cpp
  tensors/load_spread.cpp
  tensors/load_step.cpp
  tensors/model.cpp
  tensors/model_folder.cpp
  tensors/new_files.cpp
  tensors/remote_model.cpp
  tensors/save.cpp
  tensors/save_plan.cpp
  tensors/selection.cpp
  tensors/snapshot.cpp
  transfer/budget.cpp
  transfer/checksum_step.cpp
  transfer/core.cpp
  transfer/counter_layout.cpp
  transfer/counter_table.cpp
  transfer/engine.cpp
  transfer/event_watcher.cpp
  transfer/exit_guard.cpp
  transfer/file.cpp
  transfer/host_mover.cpp
  transfer/job.cpp
  transfer/joint.cpp
  transfer/mover.cpp
  transfer/notifier.cpp
  transfer/options.cpp
  transfer/outcome.cpp
  transfer/placement.cpp
  transfer/plan/extent_list.cpp
  transfer/plan/overlap.cpp
  transfer/plan/plan.cpp
  transfer/plan/segments.cpp
  transfer/published_counters.cpp
  transfer/queued/feeders.cpp
  transfer/queued/slot_pool.cpp
  transfer/queued/stream_queue.cpp
  transfer/request.cpp
  transfer/routes/choice.cpp
  transfer/routes/gds.cpp
  transfer/routes/gds_gate.cpp
  transfer/routes/gds_probe.cpp
  transfer/routes/packed.cpp
  transfer/routes/router.cpp
  transfer/routes/side_staging.cpp
  transfer/routes/staged.cpp
  transfer/scheduler.cpp
  transfer/source_set.cpp
  transfer/step.cpp
  transfer/trace.cpp
  transfer/transfer.cpp)
add_library(headrace::headrace ALIAS headrace)
add_dependencies(headrace headrace_gds_probe)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC ../include)
target_link_libraries(headrace PRIVATE headrace_internal)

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
set(parts headrace headrace_formats headrace_lower)
add_library(headrace_shared SHARED)
add_library(headrace::shared ALIAS headrace_shared)
foreach(part ${parts})
  target_sources(headrace_shared PRIVATE $<TARGET_OBJECTS:${part}>)
  # Calls inside the library stay direct, and may be inlined.
  target_compile_options(${part} PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden)
endforeach()
add_dependencies(headrace_shared headrace)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(
  headrace_shared
  PROPERTIES OUTPUT_NAME headrace
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
             LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
             LINK_DEPENDS "${exports}")
target_compile_features(headrace_shared PUBLIC cxx_std_20)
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

# Not part of the library: only the command uses it.
add_library(
  headrace_diagnose STATIC
  diagnose/bundle/archive.cpp
  diagnose/bundle/bundle.cpp
  diagnose/bundle/redaction.cpp
  diagnose/examination.cpp
  diagnose/facts/gather.cpp
  diagnose/facts/gather_devices.cpp
  diagnose/facts/gather_places.cpp
  diagnose/facts/gather_software.cpp
  diagnose/facts/machine_files.cpp
  diagnose/facts/mounts.cpp
  diagnose/facts/observations.cpp
  diagnose/facts/settings.cpp
  diagnose/live/isolation.cpp
  diagnose/live/nvml.cpp
  diagnose/live/observe.cpp
  diagnose/live/trials.cpp
  diagnose/rules/cufile_log.cpp
  diagnose/rules/diagnosis.cpp
  diagnose/rules/fabric.cpp
  diagnose/rules/finding.cpp
  diagnose/rules/fixes.cpp
  diagnose/rules/p2pdma.cpp
  diagnose/rules/settings.cpp
  diagnose/rules/software.cpp
  diagnose/rules/storage.cpp
  diagnose/rules/topology.cpp
  diagnose/rules/transfers.cpp
  diagnose/rules/ways.cpp
  diagnose/words.cpp)
target_compile_options(headrace_diagnose PRIVATE -O1) # It is all text, and needs no speed.
target_link_libraries(headrace_diagnose PUBLIC headrace headrace_internal
                      PRIVATE nlohmann_json::nlohmann_json)

# Not part of the library: the command and the benchmarks use it.
add_library(
  headrace_bench STATIC
  bench/block_sums.cpp
  bench/ceilings.cpp
  bench/cursor.cpp
  bench/destination.cpp
  bench/gdsio/cufile_channel.cpp
  bench/gdsio/flags.cpp
  bench/gdsio/gpu_calls.cpp
  bench/gdsio/job_file.cpp
  bench/gdsio/payload.cpp
  bench/gdsio/posix_channel.cpp
  bench/gdsio/result_line.cpp
  bench/gdsio/run.cpp
  bench/gdsio/settings.cpp
  bench/gdsio/slot_channel.cpp
  bench/latencies.cpp
  bench/measurement.cpp
  bench/parallel.cpp
  bench/random_data.cpp
  bench/reference_checksum.cpp
  bench/rig.cpp
  bench/scratch_file.cpp
  bench/survey.cpp
  bench/sweep.cpp
  bench/workload.cpp)
target_link_libraries(headrace_bench PUBLIC headrace headrace_internal)

# Nor are these: what `headrace stats` reads, and what `verify` and `selftest` check.
add_library(headrace_monitor STATIC monitor/activity.cpp monitor/nvidia_fs.cpp monitor/processes.cpp
                                    monitor/prometheus.cpp)
target_link_libraries(headrace_monitor PUBLIC headrace headrace_internal)
add_library(headrace_verify STATIC verify/checksums.cpp verify/held_signals.cpp verify/rig.cpp
                                   verify/routes.cpp verify/selftest.cpp verify/trial.cpp)
target_link_libraries(headrace_verify PUBLIC headrace_bench)
