#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::tensors {

/// Which file of a sharded model holds each tensor.
struct ShardIndex {
  static constexpr std::uint64_t max_size = 100'000'000;

  struct Item {
    std::string name;
    std::size_t shard = 0;
  };

  std::vector<std::string> shards;  ///< Relative to the index's folder, and never above it.
  std::vector<Item> tensors;
};

/// Reads it as Python's `json` does for transformers: NaN and Infinity are values, and of a
/// repeated key the last counts.
[[nodiscard]] ShardIndex parse_shard_index(std::string_view json, std::string_view path);

/// Throws if it would pass the limit.
[[nodiscard]] std::string format_shard_index(const ShardIndex& index, std::uint64_t total_bytes,
                                             std::string_view path);

}  // namespace headrace::tensors
