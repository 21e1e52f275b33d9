#include "verify/transfer_plan.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include <fmt/core.h>

#include "base/size.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::cli::verify {
namespace {

constexpr std::uint64_t block = storage::block_size;

const RowLayout& source_of(const PlannedTransfer& moved, Direction direction) {
  return direction == Direction::read ? moved.file : moved.memory;
}

const RowLayout& destination_of(const PlannedTransfer& moved, Direction direction) {
  return direction == Direction::read ? moved.memory : moved.file;
}

std::uint64_t end_of(const PlannedTransfer& moved, const RowLayout& side) {
  return side.offset + ((moved.count - 1) * side.stride) + moved.length;
}

/// Puts a case, whose offsets count from the start of a block, a whole block behind the others.
void append(TransferPlan& plan, PlannedTransfer moved) {
  moved.file.offset += base::align_up(plan.file_size, block) + block;
  moved.memory.offset += base::align_up(plan.memory_size, block) + block;
  plan.file_size = end_of(moved, moved.file);
  plan.memory_size = end_of(moved, moved.memory);
  plan.cases.push_back(moved);
}

/// Where the byte at `position` of the destination comes from, if the case moves one there.
std::optional<std::uint64_t> origin_of(std::uint64_t position, const PlannedTransfer& moved,
                                       Direction direction) {
  const RowLayout& from = source_of(moved, direction);
  const RowLayout& to = destination_of(moved, direction);
  if (position < to.offset || position >= end_of(moved, to)) return std::nullopt;
  const std::uint64_t row = moved.count == 1 ? 0 : (position - to.offset) / to.stride;
  const std::uint64_t column = position - to.offset - (row * to.stride);
  if (column >= moved.length) return std::nullopt;
  return from.offset + (row * from.stride) + column;
}

/// The case whose rows, or the bytes around them, hold `position` of the destination.
const PlannedTransfer& case_near(std::uint64_t position, const TransferPlan& plan,
                                 Direction direction) {
  const auto near = std::ranges::find_if(plan.cases, [&](const PlannedTransfer& moved) {
    return position <
           base::align_up(end_of(moved, destination_of(moved, direction)), block) + (block / 2);
  });
  return near == plan.cases.end() ? plan.cases.back() : *near;
}

}  // namespace

TransferPlan edge_case_plan(std::uint64_t longest, bool with_rows) {
  TransferPlan plan;
  const auto run = [&](std::uint64_t length, std::uint64_t in_file, std::uint64_t in_memory) {
    append(plan, {.length = length, .file = {in_file}, .memory = {in_memory}});
  };
  run(longest | 1, 1, 3);
  run(base::align_up(longest / 2, block), 0, 0);
  run(1, 0, 0);
  run(2, block - 1, block - 1);
  run(511, 1, 0);
  run(512, 512, 512);
  run(block - 1, 0, 1);
  run(block, 0, 0);
  run(block, 1, 1);
  run(block + 1, block - 1, 7);
  run(16 * block, 0, 1);
  run((17 * block) + 1, 513, 513);
  if (with_rows) {
    append(plan, {.length = 1, .count = 300, .file = {5, 3}, .memory = {1, 2}});
    append(plan, {.length = 37, .count = 500, .file = {11, 301}, .memory = {0, 37}});
    append(plan, {.length = block, .count = 20, .file = {0, 2 * block}, .memory = {0, 3 * block}});
    append(plan, {.length = 9001, .count = 20, .file = {7, 10007}, .memory = {9, 9013}});
  }
  run((3 * block) + 123, 0, 2);
  plan.memory_size += block;
  return plan;
}

Images make_images(const TransferPlan& plan, Direction direction, std::uint64_t seed) {
  const bool is_read = direction == Direction::read;
  Images images{.source = random_bytes(is_read ? plan.file_size : plan.memory_size, seed),
                .before = random_bytes(is_read ? plan.memory_size : plan.file_size, ~seed),
                .after = {}};
  images.after = images.before;
  for (const PlannedTransfer& moved : plan.cases) {
    const RowLayout& from = source_of(moved, direction);
    const RowLayout& to = destination_of(moved, direction);
    for (std::uint64_t row = 0; row < moved.count; ++row) {
      const auto bytes =
          std::span{images.source}.subspan(from.offset + (row * from.stride), moved.length);
      const std::uint64_t place = to.offset + (row * to.stride);
      std::memcpy(&images.after[place], bytes.data(), bytes.size());
      std::ranges::transform(bytes, &images.before[place], std::bit_not{});
    }
  }
  return images;
}

std::optional<Mismatch> find_mismatch(const TransferPlan& plan, Direction direction,
                                      const Images& images, std::span<const std::byte> found) {
  if (std::memcmp(found.data(), images.after.data(), found.size()) == 0) return std::nullopt;
  const auto [wrong, right] = std::ranges::mismatch(found, images.after);
  const auto position = static_cast<std::uint64_t>(wrong - found.begin());
  const PlannedTransfer& moved = case_near(position, plan, direction);
  const auto origin = origin_of(position, moved, direction);
  const bool is_read = direction == Direction::read;
  WrongByte byte{.file_offset = is_read ? origin : position,
                 .memory_offset = is_read ? position : origin,
                 .expected = std::to_integer<std::uint8_t>(*right),
                 .found = std::to_integer<std::uint8_t>(*wrong),
                 .count = std::transform_reduce(wrong, found.end(), right, std::uint64_t{0},
                                                std::plus{}, std::not_equal_to{})};
  if (byte.file_offset) *byte.file_offset += plan.file_start;

  const std::string place = origin ? fmt::format("file offset {} and memory offset {}",
                                                 *byte.file_offset, *byte.memory_offset)
                                   : fmt::format("{} offset {}", is_read ? "memory" : "file",
                                                 byte.file_offset.value_or(position));
  const char* const cause = !origin                             ? "was overwritten, beside"
                            : *wrong == images.before[position] ? "never arrived, in"
                                                                : "was changed, in";
  return Mismatch{
      byte,
      fmt::format("the byte at {} is 0x{:02x}, not 0x{:02x}. It {} a transfer of {}. "
                  "Wrong bytes in all: {}",
                  place, byte.found, byte.expected, cause, describe(plan, moved), byte.count)};
}

std::string describe(const TransferPlan& plan, const PlannedTransfer& moved) {
  return fmt::format("{}{} byte{} at file offset {} and memory offset {}",
                     moved.count > 1 ? fmt::format("{} rows of ", moved.count) : "", moved.length,
                     moved.length == 1 ? "" : "s", plan.file_start + moved.file.offset,
                     moved.memory.offset);
}

}  // namespace headrace::cli::verify
