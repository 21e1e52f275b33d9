#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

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
  /// A row is cut only at multiples of this, so that a step never sees part of a number.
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

}  // namespace headrace::transfer
