#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/model.hpp>

// NumPy's basic indexing: which elements a slice takes, wherever they are stored.
namespace headrace::tensors {

/// What a slice takes of one axis: `count` indices, ascending from `first`.
struct Taken {
  std::uint64_t first = 0;
  std::uint64_t count = 1;
  std::uint64_t step = 1;
  bool is_reversed = false;     ///< The result has them in descending order.
  std::size_t result_axis = 0;  ///< Unless an integer has removed the axis.
};

struct Indexing {
  std::vector<Taken> axes;  ///< One for each of the tensor's.
  Shape shape;              ///< Of the result.
};

/// Throws as `shape_of` does.
[[nodiscard]] Indexing apply_slice(const TensorInfo& tensor, const Slice& slice);

[[nodiscard]] Strides c_order_strides(const Shape& shape);

[[nodiscard]] Error slice_error(const TensorInfo& tensor, ErrorCode code, std::string cause,
                                std::string hint = {});

/// Of a step or a stride. Unlike `std::abs`, it takes the lowest number too.
[[nodiscard]] constexpr std::uint64_t magnitude(std::int64_t number) noexcept {
  return number < 0 ? 0 - static_cast<std::uint64_t>(number) : static_cast<std::uint64_t>(number);
}

}  // namespace headrace::tensors
