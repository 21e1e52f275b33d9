add_executable(fuzzer EXCLUDE_FROM_ALL)
headrace_add_unit(fuzzer targets FOLDERS .)
target_link_libraries(fuzzer PRIVATE headrace_internal)
if(NOT HEADRACE_SANITIZERS MATCHES fuzzer)
  return() # The linter knows the targets now, but only the fuzz preset can link them.
endif()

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
headrace_add_unit(fuzzer parsers FILES ${parsers})
target_link_libraries(fuzzer PRIVATE nlohmann_json::nlohmann_json)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
