#include "transfer/plan/extent_list.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace headrace::transfer {

ExtentList ExtentList::sorted(std::vector<Piece> pieces) {
  const auto by_file = [](const Piece& left, const Piece& right) {
    return left.source != right.source ? left.source < right.source : left.offset < right.offset;
  };
  if (!std::ranges::is_sorted(pieces, by_file)) std::ranges::sort(pieces, by_file);
  for (Piece& piece : pieces) {
    if (piece.is_dense_in_file() && piece.is_dense_in_memory()) {
      piece = piece.within(0, 0, piece.bytes());
    }
  }
  ExtentList list;
  list.bytes_ = count_bytes(pieces);
  list.pieces_ = std::move(pieces);
  return list;
}

ExtentList ExtentList::packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                              std::uint64_t length) {
  ExtentList list;
  list.is_packed_ = true;
  list.bytes_ = length * offsets.size();
  list.memory_ = memory;
  list.offsets_ = offsets;
  list.length_ = length;
  return list;
}

ExtentList ExtentList::packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                              std::span<const std::uint64_t> lengths) {
  ExtentList list = packed(memory, offsets, 0);
  list.starts_.resize(lengths.size() + 1);
  std::inclusive_scan(lengths.begin(), lengths.end(), list.starts_.begin() + 1);
  list.bytes_ = list.starts_.back();
  return list;
}

void ExtentList::keep() {
  if (!kept_offsets_.empty()) return;
  kept_offsets_.assign(offsets_.begin(), offsets_.end());
  offsets_ = kept_offsets_;
}

}  // namespace headrace::transfer
