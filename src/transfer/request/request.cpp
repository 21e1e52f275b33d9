#include "transfer/request/request.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

namespace headrace::transfer {
namespace {

/// Sums and products stop here, which is beyond any file and any memory.
constexpr std::uint64_t too_large = std::numeric_limits<std::uint64_t>::max();
constexpr std::uint64_t largest_offset = std::numeric_limits<std::int64_t>::max();

std::uint64_t add(std::uint64_t left, std::uint64_t right) {
  std::uint64_t sum = 0;
  return __builtin_add_overflow(left, right, &sum) ? too_large : sum;
}

std::uint64_t multiply(std::uint64_t left, std::uint64_t right) {
  std::uint64_t product = 0;
  return __builtin_mul_overflow(left, right, &product) ? too_large : product;
}

/// From the first byte of the first row to the last byte of the last.
std::uint64_t span_of(const Piece& piece, std::uint64_t stride) {
  return add(multiply(piece.count - 1, stride), piece.length);
}

}  // namespace

Request::Request(Direction direction, std::span<const std::shared_ptr<storage::Source>> sources,
                 WriteLedger& ledger, base::Clock::time_point start)
    : start_{start},
      direction_{direction},
      sources_{std::make_unique<SourceSet>(sources, direction, ledger)} {}

void Request::set_range(std::span<std::byte> memory, std::uint64_t offset) {
  std::uint64_t length = memory.size();
  if (direction_ == Direction::read && offset <= largest_offset) {
    length = std::min(length, sources_->size_of(0) - std::min(offset, sources_->size_of(0)));
  }
  if (length > 0 || offset > largest_offset) check_in_file(0, offset, length);
  placement_.add(memory.data(), memory.size(), direction_);
  extents_ = ExtentList::packed(memory.data(), {&offset, 1}, length);
  extents_.keep();
}

void Request::set_ranges(std::span<std::byte> memory, std::span<const std::uint64_t> offsets,
                         const Lengths& lengths) {
  const auto each = lengths.each();
  if (each && each->size() != offsets.size()) {
    throw error(ErrorCode::invalid_argument,
                fmt::format("there are {} offsets but {} lengths", offsets.size(), each->size()),
                "Give one length for each offset, or a single number");
  }
  const std::uint64_t common = lengths.common();
  std::uint64_t total = 0;
  if (each) {
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      if ((*each)[i] > 0) check_in_file(0, offsets[i], (*each)[i]);
      total = add(total, (*each)[i]);
    }
  } else if (common > 0 && !offsets.empty()) {
    check_in_file(0, std::ranges::max(offsets), common);
    total = multiply(common, offsets.size());
  }
  if (total > memory.size()) {
    throw error(
        ErrorCode::out_of_range,
        fmt::format("the ranges hold {} bytes, but the memory only {}", total, memory.size()),
        "Give a larger buffer");
  }
  placement_.add(memory.data(), memory.size(), direction_);
  extents_ = !each ? ExtentList::packed(memory.data(), offsets, common)
                   : ExtentList::packed(memory.data(), offsets, *each);
  check_file_overlap();
}

void Request::set_extents(std::vector<Piece> pieces) {
  std::vector<Stripe> stripes;
  if (direction_ == Direction::read) stripes.reserve(pieces.size());
  for (Piece& piece : pieces) {
    if (piece.memory_stride == 0) piece.memory_stride = piece.length;
    settle_in_file(piece);
    piece.allocation =
        placement_.add(piece.memory, span_of(piece, piece.memory_stride), direction_);
    if (direction_ != Direction::read) continue;
    stripes.push_back(
        {0, base::address_of(piece.memory), piece.length, piece.count, piece.memory_stride});
  }
  check_memory_overlap(std::move(stripes));
  extents_ = ExtentList::sorted(std::move(pieces));
  check_file_overlap();
}

void Request::set_extents(std::vector<Piece> pieces, std::span<const std::span<std::byte>> targets,
                          std::shared_ptr<Step> step) {
  step_ = std::move(step);
  std::vector<Stripe> stripes;
  std::vector<std::uint32_t> allocations;
  for (const std::span<std::byte> target : targets) {
    allocations.push_back(placement_.add(target.data(), target.size(), direction_));
    if (direction_ != Direction::read || target.empty()) continue;
    stripes.push_back({0, base::address_of(target.data()), target.size(), 1, target.size()});
  }
  check_memory_overlap(std::move(stripes));
  for (Piece& piece : pieces) {
    piece.memory_stride = piece.length;
    settle_in_file(piece);
    if (!is_indirect()) piece.allocation = allocations[piece.tag];
  }
  extents_ = ExtentList::sorted(std::move(pieces));
  check_file_overlap();
}

void Request::settle_in_file(Piece& piece) const {
  if (piece.file_stride == 0) piece.file_stride = piece.length;
  check_in_file(piece.source, piece.offset, span_of(piece, piece.file_stride));
}

void Request::check_in_file(std::uint32_t source, std::uint64_t offset, std::uint64_t span) const {
  const std::uint64_t end = add(offset, span);
  if (end > largest_offset) {
    throw error_at(source, offset, ErrorCode::out_of_range,
                   "the range ends beyond the largest offset that a file can have",
                   "Check for a negative number or an overflow");
  }
  if (direction_ == Direction::read && end > sources_->size_of(source)) {
    throw error_at(source, offset, ErrorCode::out_of_range,
                   fmt::format("the range ends at {}, but the file has only {} bytes", end,
                               sources_->size_of(source)),
                   "Check the offsets, and that the file is complete");
  }
}

void Request::check_file_overlap() const {
  if (direction_ != Direction::write) return;
  // Two sources may be one file, opened twice.
  std::map<storage::Identity, std::uint32_t> first_source;
  std::vector<std::uint32_t> spaces(sources_->size());
  for (std::uint32_t source = 0; source < spaces.size(); ++source) {
    spaces[source] = first_source.try_emplace(sources()[source].identity(), source).first->second;
  }
  std::vector<Stripe> stripes;
  stripes.reserve(extents_.size());
  for (std::size_t index = 0; index < extents_.size(); ++index) {
    const Piece piece = extents_[index];
    if (piece.length == 0) continue;
    stripes.push_back(
        {spaces[piece.source], piece.offset, piece.length, piece.count, piece.file_stride});
  }
  if (const auto overlap = find_overlap(std::move(stripes))) {
    throw error_at(overlap->space, overlap->position, ErrorCode::invalid_argument,
                   "two ranges of one call overlap there",
                   "Write them in two calls, in the order that you mean");
  }
}

void Request::check_memory_overlap(std::vector<Stripe> stripes) const {
  if (const auto overlap = find_overlap(std::move(stripes))) {
    throw error(ErrorCode::invalid_argument,
                fmt::format("two ranges would both fill the memory at {:#x}", overlap->position),
                "Give each its own place");
  }
}

Error Request::error(ErrorCode code, std::string cause, std::string hint) const {
  return Error{{.code = code,
                .operation = verb(direction_),
                .path = sources_->size() == 1 ? sources()[0].name() : "",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

Error Request::error_at(std::uint32_t source, std::uint64_t offset, ErrorCode code,
                        std::string cause, std::string hint) const {
  return Error{{.code = code,
                .operation = verb(direction_),
                .path = sources()[source].name(),
                .offset = offset,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

}  // namespace headrace::transfer
