#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <headrace/tensor.hpp>

#include "cuda/kernels/parameters.hpp"
#include "tensors/formats/entry.hpp"
#include "transfer/plan/extents.hpp"

namespace headrace::tensors {

/// Which stored bytes a slice wants, and how they become a dense array in C order. Pure.
///
/// It counts in *numbers*: elements, halves of complex ones, or bytes of packed and opaque ones.
/// They are read in ascending order. Reversing and transposing are left to the `Order`.
class Selection {
 public:
  /// Throws as `bytes_of` does.
  Selection(const TensorInfo& tensor, const Encoding& encoding, const Slice& slice,
            std::optional<DType> dtype);

  [[nodiscard]] cuda::Conversion conversion() const noexcept { return conversion_; }
  [[nodiscard]] std::uint64_t stored_bytes() const noexcept {
    return numbers_ * size_of(conversion_.from);
  }
  [[nodiscard]] std::uint64_t result_bytes() const noexcept {
    return numbers_ * size_of(conversion_.to);
  }

  /// Nothing if the numbers stay in order.
  [[nodiscard]] std::optional<cuda::Order> order() const;

  /// How many bytes into the result the first stored number goes.
  [[nodiscard]] std::uint64_t origin() const noexcept { return origin_ * size_of(conversion_.to); }

  /// Appends extents like `whole`, whose offset is the tensor's. They fill its memory densely.
  void append_extents(const transfer::Piece& whole, std::vector<transfer::Piece>& pieces) const;

  struct Axis {
    std::uint64_t count;
    std::uint64_t stride;  ///< In the file.
    std::int64_t place;    ///< The stride in the result.
  };

 private:
  void select(const TensorInfo& tensor, const Encoding& encoding, const Slice& slice);

  cuda::Conversion conversion_;
  std::uint64_t numbers_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t origin_ = 0;
  std::vector<Axis> axes_;  // As they are read, the fastest first. None for a whole in C order.
};

}  // namespace headrace::tensors
