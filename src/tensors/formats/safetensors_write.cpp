#include <algorithm>
#include <array>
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

void append_metadata(std::string& json, const auto& metadata, std::string_view path) {
  for (const auto& [key, value] : metadata) {
    if (!base::is_utf8(key) || !base::is_utf8(value)) {
      throw save_refusal(path, fmt::format("the metadata under {} is not UTF-8", quote_name(key)),
                         "Encode it as text");
    }
    json += fmt::format(",{}:{}", json_string(key), json_string(value));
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

/// Closes and pads the JSON, and puts its length before it.
std::string finish_header(std::string json, std::string_view path) {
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
  return header + json;
}

}  // namespace

Layout lay_out(std::span<const TensorInfo> tensors, const Metadata& metadata,
               std::string_view path) {
  std::vector<std::uint64_t> offsets = place(tensors);
  Metadata stored = metadata;
  stored.try_emplace("format", "pt");
  stored.erase(std::string{checksum_key});
  std::string json = blank_header_start(tensors.size());
  append_metadata(json, stored, path);
  json += '}';
  for (std::size_t i = 0; i < tensors.size(); ++i)
    append_tensor(json, tensors[i], offsets[i], path);
  std::string header = finish_header(std::move(json), path);
  for (std::uint64_t& offset : offsets) offset += header.size();
  return {std::move(offsets),
          [header = std::move(header)](std::span<const std::uint32_t> checksums) {
            std::vector<Frame> frames{{0, header}};
            fill_checksums(frames.front().bytes, checksums);
            return frames;
          }};
}

std::string plain_header(std::vector<TensorInfo>& tensors,
                         const std::optional<OrderedMetadata>& metadata, std::string_view path) {
  // clang-format off
  constexpr auto order = std::to_array<std::string_view>({
      "U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16", "F8_E5M2FNUZ",
      "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2", "I8", "U8", "F6_E3M2", "F6_E2M3", "F4", "BOOL"});
  // clang-format on
  std::ranges::sort(tensors, {}, [&](const TensorInfo& tensor) {
    return std::pair{std::ranges::find(order, traits_of(tensor.dtype).safetensors_name),
                     std::string_view{tensor.name}};
  });
  // Each entry starts with a comma, which the first of an object must lose.
  const auto opened = [](std::string entries) { return entries.replace(0, 1, "{"); };
  std::string json;
  if (metadata) {
    append_metadata(json, *metadata, path);
    json = fmt::format(R"(,"{}":{}}})", metadata_key, opened(json));
  }
  std::uint64_t end = 0;
  for (const TensorInfo& tensor : tensors) {
    append_tensor(json, tensor, std::exchange(end, end + tensor.bytes), path);
  }
  return finish_header(opened(std::move(json)), path);
}

}  // namespace headrace::tensors::safetensors
