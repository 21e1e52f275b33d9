#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <headrace/model.hpp>

#include "cuda/kernels/parameters.hpp"
#include "tensors/catalog/catalog.hpp"
#include "transfer/plan/extents.hpp"

namespace headrace::tensors {

/// The most extents of one slice, and of all the stored views that one request takes.
inline constexpr std::uint64_t max_extents = 1 << 22;

/// Which stored bytes a read takes, and where in its memory they go. It does no I/O.
///
/// It counts in *numbers*: elements, halves of complex ones, or bytes of packed and opaque ones.
/// They are read in ascending order. The `Order` reverses, transposes and spaces them.
class ReadLayout {
 public:
  struct Axis {
    std::uint64_t count;
    std::uint64_t file_stride;
    std::int64_t memory_stride;
  };

  /// Throws as `bytes_of` does, and `invalid_argument` for strides that cannot be filled.
  ReadLayout(const TensorInfo& tensor, const Encoding& encoding, const TensorRead& read);

  [[nodiscard]] cuda::Conversion conversion() const noexcept { return conversion_; }
  [[nodiscard]] std::uint64_t stored_bytes() const noexcept {
    return numbers_ * size_of(conversion_.from);
  }

  /// From the lowest byte that is filled to the end of the highest, gaps included.
  [[nodiscard]] std::uint64_t memory_bytes() const noexcept {
    return reach_ * size_of(conversion_.to);
  }

  /// How many bytes into the memory the first stored number goes.
  [[nodiscard]] std::uint64_t origin() const noexcept { return origin_ * size_of(conversion_.to); }

  /// Nothing if the numbers arrive in order and without gaps.
  [[nodiscard]] std::optional<cuda::Order> order() const;

  /// In the order in which they are read, the fastest first. None for a whole tensor in C order.
  [[nodiscard]] const std::vector<Axis>& axes() const noexcept { return axes_; }

  /// The same memory by ascending, positive strides. Only the counts and those strides are valid.
  [[nodiscard]] std::vector<Axis> axes_in_memory() const;

  /// Appends extents like `whole`, whose offset is the tensor's. Their `memory` counts the stored
  /// bytes without gaps.
  void append_extents(const transfer::Piece& whole, std::vector<transfer::Piece>& pieces) const;

 private:
  void lay_out(const TensorInfo& tensor, const Encoding& encoding, const TensorRead& read);

  cuda::Conversion conversion_;
  std::uint64_t numbers_ = 0;
  std::uint64_t reach_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t origin_ = 0;
  std::vector<Axis> axes_;
};

/// For a stored view with which a load would pass `max_extents`.
[[nodiscard]] Error scattered_view_error(const TensorInfo& tensor);

/// The first `bytes` of a read's memory. Throws `out_of_range` if it has fewer.
[[nodiscard]] std::span<std::byte> room_for(const TensorInfo& tensor, std::uint64_t bytes,
                                            std::span<std::byte> memory);

/// Throws unless each read has room, and no two fill the same byte. Strided ones may interleave.
void require_apart(const Catalog& catalog, std::span<const TensorRead> reads);

}  // namespace headrace::tensors
