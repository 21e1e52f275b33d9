#include "transfer/plan/segments.hpp"

#include "storage/local/blocks.hpp"

namespace headrace::transfer {
namespace {

void append(std::vector<storage::Segment>& segments, const storage::Segment& next) {
  if (!segments.empty() && segments.back().end() == next.offset &&
      segments.back().memory + segments.back().length == next.memory) {
    segments.back().length += next.length;
  } else {
    segments.push_back(next);
  }
}

}  // namespace

void segments_in_place(std::span<const Piece> pieces, std::vector<storage::Segment>& segments) {
  segments.clear();
  for_each_row(pieces,
               [&](const Piece& row) { append(segments, {row.offset, row.memory, row.length}); });
}

std::byte* segments_packed(std::span<const Piece> pieces, std::byte* buffer,
                           std::vector<storage::Segment>& segments) {
  segments.clear();
  if (pieces.empty()) return buffer;
  std::byte* const start = packed_start(buffer, pieces.front().offset);
  std::byte* next = start;
  for_each_row(pieces, [&](const Piece& row) {
    append(segments, {row.offset, next, row.length});
    next += row.length;
  });
  return start;
}

std::byte* packed_start(std::byte* buffer, std::uint64_t offset) noexcept {
  return buffer + (offset % storage::block_size);
}

}  // namespace headrace::transfer
