#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transfer/plan/piece.hpp"

namespace headrace::transfer {

/// The extents of a transfer, in the order in which they are planned.
///
/// A *packed* list fills one run of memory from one source. It keeps the caller's order, so that
/// each chunk is one DMA, and takes 8 or 16 bytes an extent. Any other list is sorted by file.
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
  std::vector<Piece> pieces_;

  std::byte* memory_ = nullptr;
  std::span<const std::uint64_t> offsets_;
  std::vector<std::uint64_t> kept_offsets_;
  std::uint64_t length_ = 0;           // Of every extent, unless there are `starts_`.
  std::vector<std::uint64_t> starts_;  // In memory, and the end of the last.
};

}  // namespace headrace::transfer
