#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace headrace::transfer {

/// An extent, or part of one, as the engine holds it: checked, and with both strides spelled out.
struct Piece {
  std::uint64_t offset = 0;
  std::byte* memory = nullptr;
  std::uint64_t length = 0;
  std::uint64_t count = 1;
  std::uint64_t file_stride = 0;
  std::uint64_t memory_stride = 0;
  std::uint32_t source = 0;
  /// The driver refuses a copy that spans two allocations, even if they touch.
  std::uint32_t allocation = 0;
  /// Tells a step what the bytes belong to. Pieces with different tags are never merged.
  std::uint32_t tag = 0;
  /// A row is cut only at multiples of this, so that a step never sees part of a number or
  /// of a compressed block.
  std::uint32_t granule = 1;

  [[nodiscard]] std::uint64_t bytes() const noexcept { return length * count; }

  /// `rows` whole rows from row `first`.
  [[nodiscard]] Piece rows(std::uint64_t first, std::uint64_t rows) const noexcept {
    Piece part = *this;
    part.offset += first * file_stride;
    part.memory += first * memory_stride;
    part.count = rows;
    return part;
  }

  /// `bytes` of row `row`, from its byte `first`.
  [[nodiscard]] Piece within(std::uint64_t row, std::uint64_t first,
                             std::uint64_t bytes) const noexcept {
    Piece part = rows(row, 1);
    part.offset += first;
    part.memory += first;
    part.length = bytes;
    return part;
  }

  /// Whether `next` starts where this ends, and neither has a gap of its own.
  [[nodiscard]] bool meets_in_file(const Piece& next) const noexcept {
    return source == next.source && is_dense_in_file() && next.is_dense_in_file() &&
           offset + bytes() == next.offset;
  }
  [[nodiscard]] bool meets_in_memory(const Piece& next) const noexcept {
    return allocation == next.allocation && is_dense_in_memory() && next.is_dense_in_memory() &&
           memory + bytes() == next.memory;
  }

  [[nodiscard]] bool is_dense_in_file() const noexcept {
    return count == 1 || file_stride == length;
  }
  [[nodiscard]] bool is_dense_in_memory() const noexcept {
    return count == 1 || memory_stride == length;
  }
};

template <typename Visit>
void for_each_row(std::span<const Piece> pieces, const Visit& visit) {
  for (const Piece& piece : pieces) {
    for (std::uint64_t row = 0; row < piece.count; ++row) visit(piece.rows(row, 1));
  }
}

[[nodiscard]] inline std::uint64_t count_rows(std::span<const Piece> pieces) noexcept {
  std::uint64_t rows = 0;
  for (const Piece& piece : pieces) rows += piece.count;
  return rows;
}

[[nodiscard]] inline std::uint64_t count_bytes(std::span<const Piece> pieces) noexcept {
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes();
  return bytes;
}

/// The extents of a transfer, in the order in which they are planned.
///
/// A *packed* list fills one run of memory from one source. It keeps the caller's order, so that
/// each task is one DMA, and takes 8 or 16 bytes an extent. Any other list is sorted by file.
class ExtentList {
 public:
  ExtentList() = default;
  ExtentList(ExtentList&&) = default;  // No copies: `offsets_` may point into this object's own.
  ExtentList& operator=(ExtentList&&) = default;
  ~ExtentList() = default;

  [[nodiscard]] static ExtentList sorted(std::vector<Piece> pieces);

  /// These borrow `offsets` until `keep` is called. The total length must not overflow.
  [[nodiscard]] static ExtentList packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                                         std::uint64_t length);
  [[nodiscard]] static ExtentList packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                                         std::span<const std::uint64_t> lengths);

  /// Copies what was borrowed.
  void keep();

  [[nodiscard]] std::size_t size() const noexcept { return pieces_.size() + offsets_.size(); }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] bool is_packed() const noexcept { return is_packed_; }

  [[nodiscard]] std::uint32_t largest_granule() const noexcept { return largest_granule_; }

  /// Whether it is packed, with one length for all.
  [[nodiscard]] bool is_uniform() const noexcept { return is_packed_ && starts_.empty(); }

  /// All the memory of a packed list.
  [[nodiscard]] std::span<std::byte> memory() const noexcept { return {memory_, bytes_}; }

  /// May be empty.
  [[nodiscard]] Piece operator[](std::size_t index) const noexcept {
    if (!is_packed_) return pieces_[index];
    const std::uint64_t start = starts_.empty() ? index * length_ : starts_[index];
    const std::uint64_t length = starts_.empty() ? length_ : starts_[index + 1] - start;
    return {.offset = offsets_[index], .memory = memory_ + start, .length = length};
  }

 private:
  bool is_packed_ = false;
  std::uint64_t bytes_ = 0;
  std::uint32_t largest_granule_ = 1;
  std::vector<Piece> pieces_;

  std::byte* memory_ = nullptr;
  std::span<const std::uint64_t> offsets_;
  std::vector<std::uint64_t> kept_offsets_;
  std::uint64_t length_ = 0;           // Of every extent, unless there are `starts_`.
  std::vector<std::uint64_t> starts_;  // In memory, and the end of the last.
};

}  // namespace headrace::transfer
