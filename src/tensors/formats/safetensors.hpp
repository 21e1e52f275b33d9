#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "tensors/formats/entry.hpp"

namespace headrace::tensors::safetensors {

inline constexpr std::size_t length_size = 8;
inline constexpr std::uint64_t max_header_size = 100'000'000;
inline constexpr std::string_view metadata_key = "__metadata__";

/// Stands for the mark of a file that is not one of several shards which Headrace saved together.
inline constexpr std::uint32_t no_mark = 0;

struct Header {
  std::vector<Entry> entries;
  Metadata metadata;
  std::uint32_t mark = no_mark;  ///< The same in all shards of one save.
};

/// The size of the JSON, from the first bytes of a file. Throws unless it can be read.
[[nodiscard]] std::uint64_t header_size(std::string_view start, std::uint64_t file_size,
                                        std::string_view path);

/// `json` is of that size. Names are not checked for repeats.
[[nodiscard]] Header parse(std::string_view json, std::uint64_t file_size, std::string_view path);

/// A file with checksums, whose one frame is its header. Throws for a type that the format lacks
/// and for too large a header.
[[nodiscard]] Layout lay_out(std::span<const TensorInfo> tensors, const Metadata& metadata,
                             std::string_view path);

using OrderedMetadata = std::vector<std::pair<std::string, std::string>>;

/// The header that the safetensors library writes, with no checksums. It sorts `tensors` into the
/// order in which their data must follow. It throws as `lay_out` does.
[[nodiscard]] std::string plain_header(std::vector<TensorInfo>& tensors,
                                       const std::optional<OrderedMetadata>& metadata,
                                       std::string_view path);

}  // namespace headrace::tensors::safetensors
