# Only the fuzz preset can link these. Elsewhere they are known, for the linter, but not built.
set(parsers
    base/crc.cpp
    base/error.cpp
    base/shared_library.cpp
    base/size.cpp
    base/text.cpp
    base/url.cpp
    codec/avx2_decoder.cpp
    codec/avx2_encoder.cpp
    codec/codec.cpp
    compute/kernels/contents.cpp
    compute/kernels/cubin.cpp
    compute/kernels/ptx.cpp
    storage/remote/aws.cpp
    storage/remote/reply.cpp
    storage/remote/variables.cpp
    tensors/dtype_table.cpp
    tensors/formats/entry.cpp
    tensors/formats/hrz/container.cpp
    tensors/formats/identify.cpp
    tensors/formats/json.cpp
    tensors/formats/npy.cpp
    tensors/formats/npy_types.cpp
    tensors/formats/parts.cpp
    tensors/formats/pickle.cpp
    tensors/formats/python_literal.cpp
    tensors/formats/pytorch/containers.cpp
    tensors/formats/pytorch/distcp.cpp
    tensors/formats/pytorch/files.cpp
    tensors/formats/pytorch/numpy.cpp
    tensors/formats/pytorch/structure.cpp
    tensors/formats/pytorch/values.cpp
    tensors/formats/pytorch/views.cpp
    tensors/formats/safetensors_checksums.cpp
    tensors/formats/safetensors_read.cpp
    tensors/formats/shard_index.cpp
    tensors/formats/zip_read.cpp)
list(TRANSFORM parsers PREPEND "${PROJECT_SOURCE_DIR}/src/")
add_library(headrace_fuzz_parsers OBJECT EXCLUDE_FROM_ALL main.cpp ${parsers})
set_target_properties(headrace_fuzz_parsers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(headrace_fuzz_parsers PUBLIC headrace_internal PRIVATE nlohmann_json::nlohmann_json)

add_custom_target(fuzzers)
foreach(parser codec cubin distcp fatbin hrz http_reply npy pickle ptx pytorch safetensors shard_index url zip)
  add_executable(fuzz_${parser} EXCLUDE_FROM_ALL ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE headrace_fuzz_parsers)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${parser})
endforeach()
