#pragma once

#include <cstdint>

#include "fuzz.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::tensors {

/// A load relies on these facts to stay within the file and the memory.
inline void require_sound(const TensorInfo& tensor, std::uint64_t file_size) {
  require(tensor.offset <= file_size && tensor.bytes <= file_size - tensor.offset);
  require(tensor.shape.size() <= max_rank);
  const auto elements = count_bits(tensor.shape, 1);
  require(elements.has_value());
  require(tensor.dtype == DType::opaque ? tensor.bytes == 0 || tensor.bytes % *elements == 0
                                        : *elements * bits_of(tensor.dtype) == 8 * tensor.bytes);
}

/// A parser may ask only for what lies within the file.
inline Fetch fetcher_for(std::string_view file) {
  return [file](std::span<Frame> frames) {
    for (auto& [offset, bytes] : frames) {
      require(offset <= file.size() && bytes.size() <= file.size() - offset);
      bytes = file.substr(offset, bytes.size());
    }
  };
}

}  // namespace headrace::tensors
