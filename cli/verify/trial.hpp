#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/counters.hpp>

#include "verify/result.hpp"

// What a route is asked to move, and what must come of it. All pure.
namespace headrace::verify {

using Bytes = std::vector<std::byte>;

/// Where rows lie in the file, or in memory.
struct Side {
  std::uint64_t offset = 0;
  std::uint64_t stride = 0;
};

/// One transfer: `count` rows of `length` bytes.
struct Case {
  std::uint64_t length = 0;
  std::uint64_t count = 1;
  Side file{};
  Side memory{};
};

/// Cases that lie apart in one file and one buffer, in order, with bytes between them that must
/// stay as they are. The last one ends the file.
struct Trial {
  std::vector<Case> cases;
  std::uint64_t file_size = 0;
  std::uint64_t memory_size = 0;
  std::uint64_t file_start =
      0;  ///< What the file's offsets and size count from. A hole lies before.
};

/// Sizes and offsets on, and one beside, the borders of sectors, blocks and chunks. The longest
/// case has about `longest` bytes. Only `with_rows` do any have more than one row.
[[nodiscard]] Trial awkward_trial(std::uint64_t longest, bool with_rows);

struct Images {
  Bytes source;
  /// The destination beforehand. Every byte that is to be moved differs from the one it replaces.
  Bytes before;
  Bytes after;
};

/// Random bytes that depend on `seed`, so that those of another trial or place cannot pass.
[[nodiscard]] Images draw_images(const Trial& trial, Direction direction, std::uint64_t seed);

struct Mismatch {
  WrongByte byte;
  std::string description;
};

/// Holds the destination as it was `found`, which is of the right size, against the images.
[[nodiscard]] std::optional<Mismatch> find_mismatch(const Trial& trial, Direction direction,
                                                    const Images& images,
                                                    std::span<const std::byte> found);

/// "4097 bytes at file offset 8191 and memory offset 8193".
[[nodiscard]] std::string describe(const Trial& trial, const Case& moved);

}  // namespace headrace::verify
