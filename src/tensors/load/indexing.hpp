#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/model.hpp>

// NumPy's basic indexing: which elements a slice takes, wherever they are stored.
namespace headrace::tensors {

/// Of a step or a stride. Unlike `std::abs`, it takes the lowest number too.
[[nodiscard]] constexpr std::uint64_t magnitude(std::int64_t number) noexcept {
  return number < 0 ? 0 - static_cast<std::uint64_t>(number) : static_cast<std::uint64_t>(number);
}

/// Evenly spaced indices of one axis, in either direction.
struct Indices {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
  std::int64_t step = 1;

  [[nodiscard]] std::uint64_t operator[](std::uint64_t i) const noexcept {
    return first + (i * static_cast<std::uint64_t>(step));
  }

  /// The same indices from the lowest.
  [[nodiscard]] Indices ascending() const noexcept {
    return step > 0 ? *this : Indices{(*this)[count - 1], count, -step};
  }

  /// `number` of them, from the one at `from`.
  [[nodiscard]] Indices part(std::uint64_t from, std::uint64_t number) const noexcept {
    return {(*this)[from], number, step};
  }

  /// How many from the one at `from` lie within `begin` and `end`, as that one does.
  [[nodiscard]] std::uint64_t count_within(std::uint64_t from, std::uint64_t begin,
                                           std::uint64_t end) const noexcept {
    const std::uint64_t room = step > 0 ? end - 1 - (*this)[from] : (*this)[from] - begin;
    return std::min(count - from, (room / magnitude(step)) + 1);
  }

  /// How many from the one at `from` lie in its block, on an axis cut into blocks of `size`.
  [[nodiscard]] std::uint64_t count_in_block(std::uint64_t from, std::uint64_t size) const {
    const std::uint64_t begin = (*this)[from] / size * size;
    return count_within(from, begin, begin + size);
  }
};

/// What a slice takes of one axis. The step of fewer than two indices is 1.
struct SlicedAxis {
  Indices indices{};
  std::size_t result_axis = 0;  ///< Unless an integer has removed the axis.
};

struct Indexing {
  std::vector<SlicedAxis> axes;  ///< One for each of the tensor's.
  Shape shape;                   ///< Of the result.
};

/// Throws as `shape_of` does.
[[nodiscard]] Indexing apply_slice(const TensorInfo& tensor, const Slice& slice);

[[nodiscard]] Strides c_order_strides(const Shape& shape);

[[nodiscard]] Error slice_error(const TensorInfo& tensor, ErrorCode code, std::string cause,
                                std::string hint = {});

}  // namespace headrace::tensors
