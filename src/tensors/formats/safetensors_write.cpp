#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/safetensors_checksums.hpp"

namespace headrace::tensors::safetensors {
namespace {

/// Wider types go first, which leaves every tensor aligned for those who map the file.
std::vector<std::uint64_t> place(std::span<const TensorInfo> tensors) {
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) {
    return std::pair{-static_cast<int>(bits_of(tensors[index].dtype)), index};
  });
  std::vector<std::uint64_t> offsets(tensors.size());
  std::uint64_t end = 0;
  for (const std::size_t index : order)
    offsets[index] = std::exchange(end, end + tensors[index].bytes);
  return offsets;
}

void append_metadata(std::string& json, Metadata metadata, std::string_view path) {
  metadata.try_emplace("format", "pt");
  for (const auto& [key, value] : metadata) {
    if (!base::is_utf8(key) || !base::is_utf8(value)) {
      throw save_refusal(path, fmt::format("the metadata under {} is not UTF-8", quote_name(key)),
                         "Encode it as text");
    }
    if (key != checksum_key) json += fmt::format(",{}:{}", json_string(key), json_string(value));
  }
}

void append_tensor(std::string& json, const TensorInfo& tensor, std::uint64_t offset,
                   std::string_view path) {
  const std::string_view dtype = traits_of(tensor.dtype).safetensors_name;
  if (dtype.empty()) {
    const std::string type = tensor.numpy_type.empty() ? std::string{to_string(tensor.dtype)}
                                                       : base::printable(tensor.numpy_type);
    throw save_refusal(path,
                       fmt::format("the tensor {} is of type {}, which safetensors lacks",
                                   quote_name(tensor.name), type),
                       "Convert it, or save to an .npz file", ErrorCode::unsupported);
  }
  if (tensor.name == metadata_key) {
    throw save_refusal(path, fmt::format("safetensors reserves the name {}", metadata_key),
                       "Rename that tensor");
  }
  std::string shape = format_shape(tensor.shape);
  std::erase(shape, ' ');
  fmt::format_to(std::back_inserter(json),
                 R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                 json_string(tensor.name), dtype, shape, offset, offset + tensor.bytes);
}

}  // namespace

Layout lay_out(std::span<const TensorInfo> tensors, const Metadata& metadata,
               std::string_view path) {
  std::vector<std::uint64_t> offsets = place(tensors);
  std::string json = blank_header_start(tensors.size());
  append_metadata(json, metadata, path);
  json += '}';
  for (std::size_t i = 0; i < tensors.size(); ++i)
    append_tensor(json, tensors[i], offsets[i], path);
  json += '}';
  json.resize(base::align_up(json.size(), 8), ' ');
  if (json.size() > max_header_size) {
    throw save_refusal(
        path,
        fmt::format("its header would be too large: {} bytes, where readers accept {}", json.size(),
                    max_header_size),
        "Save to a folder with a smaller max_shard_size, or with less metadata");
  }

  std::string header;
  append_little_endian(header, json.size(), length_size);
  header += json;
  for (std::uint64_t& offset : offsets) offset += header.size();
  return {std::move(offsets),
          [header = std::move(header)](std::span<const std::uint32_t> checksums) {
            std::vector<Frame> frames{{0, header}};
            fill_checksums(frames.front().bytes, checksums);
            return frames;
          }};
}

}  // namespace headrace::tensors::safetensors
