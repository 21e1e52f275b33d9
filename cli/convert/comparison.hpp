#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/tensor.hpp>

namespace headrace::cli::convert {

/// How the values of two tensors differ. A NaN equals any NaN, and 0.0 equals -0.0.
struct ValueDifference {
  std::uint64_t count = 0;  ///< Of the elements that differ.
  std::uint64_t nans = 0;   ///< Those of them that are NaN on one side only.
  long double largest = 0;  ///< Among the rest. It is exact for integers, and 0 for opaque types.
};

/// They have the same size.
[[nodiscard]] bool have_same_bytes(std::span<const std::byte> one,
                                   std::span<const std::byte> other);

/// Whether each element of one has an element of the other to be compared with.
[[nodiscard]] bool are_comparable(const TensorInfo& one, const TensorInfo& other);

/// Consecutive elements of a tensor.
struct Elements {
  const TensorInfo& tensor;
  std::span<const std::byte> bytes;
};

/// Adds to `difference`. Both are the same elements of tensors that are comparable.
void compare(const Elements& one, const Elements& other, ValueDifference& difference);

}  // namespace headrace::cli::convert
