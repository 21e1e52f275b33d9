#pragma once

#include <cstdint>
#include <vector>

#include <headrace/tensor.hpp>

namespace headrace::tensors {

/// What a slice takes of one axis: `count` indices, ascending from `first`.
struct Taken {
  std::uint64_t first = 0;
  std::uint64_t count = 1;
  std::uint64_t step = 1;
  bool is_reversed = false;  ///< The result has them in descending order.
};

struct Indexing {
  std::vector<Taken> axes;  ///< One for each of the tensor's.
  Shape shape;              ///< Of the result.
};

/// NumPy's basic indexing. Throws as `shape_of` does.
[[nodiscard]] Indexing apply_slice(const TensorInfo& tensor, const Slice& slice);

}  // namespace headrace::tensors
