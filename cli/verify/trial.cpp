#include "verify/trial.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include <fmt/core.h>

#include "base/size.hpp"
#include "bench/random_data.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::verify {
namespace {

constexpr std::uint64_t block = storage::block_size;

const Side& source_of(const Case& moved, Direction direction) {
  return direction == Direction::read ? moved.file : moved.memory;
}

const Side& destination_of(const Case& moved, Direction direction) {
  return direction == Direction::read ? moved.memory : moved.file;
}

std::uint64_t end_of(const Case& moved, const Side& side) {
  return side.offset + ((moved.count - 1) * side.stride) + moved.length;
}

/// Puts a case, whose offsets count from the start of a block, a whole block behind the others.
void append(Trial& trial, Case moved) {
  moved.file.offset += base::align_up(trial.file_size, block) + block;
  moved.memory.offset += base::align_up(trial.memory_size, block) + block;
  trial.file_size = end_of(moved, moved.file);
  trial.memory_size = end_of(moved, moved.memory);
  trial.cases.push_back(moved);
}

/// Where the byte at `position` of the destination comes from, if the case moves one there.
std::optional<std::uint64_t> origin_of(std::uint64_t position, const Case& moved,
                                       Direction direction) {
  const Side& from = source_of(moved, direction);
  const Side& to = destination_of(moved, direction);
  if (position < to.offset || position >= end_of(moved, to)) return std::nullopt;
  const std::uint64_t row = moved.count == 1 ? 0 : (position - to.offset) / to.stride;
  const std::uint64_t column = position - to.offset - (row * to.stride);
  if (column >= moved.length) return std::nullopt;
  return from.offset + (row * from.stride) + column;
}

/// The case whose rows, or the bytes around them, hold `position` of the destination.
const Case& case_near(std::uint64_t position, const Trial& trial, Direction direction) {
  const auto near = std::ranges::find_if(trial.cases, [&](const Case& moved) {
    return position <
           base::align_up(end_of(moved, destination_of(moved, direction)), block) + (block / 2);
  });
  return near == trial.cases.end() ? trial.cases.back() : *near;
}

}  // namespace

Trial awkward_trial(std::uint64_t longest, bool with_rows) {
  Trial trial;
  const auto run = [&](std::uint64_t length, std::uint64_t in_file, std::uint64_t in_memory) {
    append(trial, {.length = length, .file = {in_file}, .memory = {in_memory}});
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
    append(trial, {.length = 1, .count = 300, .file = {5, 3}, .memory = {1, 2}});
    append(trial, {.length = 37, .count = 500, .file = {11, 301}, .memory = {0, 37}});
    append(trial, {.length = block, .count = 20, .file = {0, 2 * block}, .memory = {0, 3 * block}});
    append(trial, {.length = 9001, .count = 20, .file = {7, 10007}, .memory = {9, 9013}});
  }
  run((3 * block) + 123, 0, 2);
  trial.memory_size += block;
  return trial;
}

Images draw_images(const Trial& trial, Direction direction, std::uint64_t seed) {
  const bool is_read = direction == Direction::read;
  Images images{.source = Bytes(is_read ? trial.file_size : trial.memory_size),
                .before = Bytes(is_read ? trial.memory_size : trial.file_size),
                .after = {}};
  bench::fill_random(images.source, seed);
  bench::fill_random(images.before, ~seed);
  images.after = images.before;
  for (const Case& moved : trial.cases) {
    const Side& from = source_of(moved, direction);
    const Side& to = destination_of(moved, direction);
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

std::optional<Mismatch> find_mismatch(const Trial& trial, Direction direction, const Images& images,
                                      std::span<const std::byte> found) {
  if (std::memcmp(found.data(), images.after.data(), found.size()) == 0) return std::nullopt;
  const auto [wrong, right] = std::ranges::mismatch(found, images.after);
  const auto position = static_cast<std::uint64_t>(wrong - found.begin());
  const Case& moved = case_near(position, trial, direction);
  const auto origin = origin_of(position, moved, direction);
  const bool is_read = direction == Direction::read;
  WrongByte byte{.file_offset = is_read ? origin : position,
                 .memory_offset = is_read ? position : origin,
                 .expected = std::to_integer<std::uint8_t>(*right),
                 .found = std::to_integer<std::uint8_t>(*wrong),
                 .count = std::transform_reduce(wrong, found.end(), right, std::uint64_t{0},
                                                std::plus{}, std::not_equal_to{})};
  if (byte.file_offset) *byte.file_offset += trial.file_start;

  const std::string place = origin ? fmt::format("file offset {} and memory offset {}",
                                                 *byte.file_offset, *byte.memory_offset)
                                   : fmt::format("{} offset {}", is_read ? "memory" : "file",
                                                 byte.file_offset.value_or(position));
  const char* const story = !origin                             ? "was overwritten, beside"
                            : *wrong == images.before[position] ? "never arrived, in"
                                                                : "was changed, in";
  return Mismatch{
      byte,
      fmt::format("the byte at {} is 0x{:02x}, not 0x{:02x}. It {} a transfer of {}. "
                  "Wrong bytes in all: {}",
                  place, byte.found, byte.expected, story, describe(trial, moved), byte.count)};
}

std::string describe(const Trial& trial, const Case& moved) {
  return fmt::format("{}{} byte{} at file offset {} and memory offset {}",
                     moved.count > 1 ? fmt::format("{} rows of ", moved.count) : "", moved.length,
                     moved.length == 1 ? "" : "s", trial.file_start + moved.file.offset,
                     moved.memory.offset);
}

}  // namespace headrace::verify
