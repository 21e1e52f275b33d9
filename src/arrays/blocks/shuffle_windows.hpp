#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "arrays/array_reader.hpp"
#include "arrays/epoch_order.hpp"

// Fits a shuffle to the blocks of its arrays, so that each is decoded about once in an epoch. Both
// functions are pure.
namespace headrace::arrays {

/// Windows of at most `bytes` of decoded blocks, or of one unit. Nothing if each array's blocks fit
/// in that together, since they can then all be kept.
[[nodiscard]] std::optional<ShuffleWindows> shuffle_windows_for(std::span<const SharedFiles> arrays,
                                                                std::uint64_t bytes);

/// What must be kept of an array's blocks for that shuffle, up to four times `bytes`.
[[nodiscard]] ArrayReader::Reuse reuse_in_shuffle(const ArrayFiles& array,
                                                  const std::optional<ShuffleWindows>& windows,
                                                  std::uint64_t bytes);

}  // namespace headrace::arrays
