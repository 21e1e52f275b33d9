#include "convert/aligned_batches.hpp"

#include <algorithm>
#include <memory>
#include <utility>

namespace headrace::cli::convert {

using tensors::TensorBatch;
using tensors::TensorPiece;

AlignedBatches::AlignedBatches(tensors::NextBatch next, std::vector<TensorPlace> places)
    : next_{std::move(next)}, places_{std::move(places)} {}

std::optional<TensorBatch> AlignedBatches::next() {
  std::optional<TensorBatch> batch = next_();
  if (!batch) return std::exchange(carried_, std::nullopt);
  if (carried_) {
    batch->pieces.insert(batch->pieces.begin(), carried_->pieces.begin(), carried_->pieces.end());
    const auto both = std::make_shared<std::pair<std::shared_ptr<Buffer>, std::shared_ptr<Buffer>>>(
        batch->buffer, carried_->buffer);
    batch->buffer = {both, both->first.get()};
  }
  std::erase_if(batch->pieces, [](const TensorPiece& piece) { return piece.memory.empty(); });
  carried_ = split_off_end(batch->pieces);
  return batch;
}

TensorBatch AlignedBatches::split_off_end(std::vector<TensorPiece>& pieces) const {
  constexpr std::uint64_t unit = 64 * base::kib;  // A smaller write is never direct.
  TensorBatch end{std::make_shared<Buffer>(unit, Device::host())};
  if (pieces.empty()) return end;
  const TensorPiece& last = pieces.back();
  const auto [file, start] = places_[last.tensor];
  std::uint64_t left = (start + last.offset + last.memory.size()) % unit;
  while (left > 0 && !pieces.empty() && places_[pieces.back().tensor].file == file) {
    TensorPiece& piece = pieces.back();
    const std::uint64_t moved = std::min(left, piece.memory.size());
    const std::uint64_t kept = piece.memory.size() - moved;
    left -= moved;
    const std::span copy = end.buffer->span().subspan(left, moved);
    std::ranges::copy(piece.memory.last(moved), copy.begin());
    end.pieces.push_back({piece.tensor, piece.offset + kept, copy});
    piece.memory = piece.memory.first(kept);
    if (kept == 0) pieces.pop_back();
  }
  std::ranges::reverse(end.pieces);
  return end;
}

}  // namespace headrace::cli::convert
