#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/engine.hpp>

#include "test_data.hpp"
#include "verify/result.hpp"

// Checks the routes. What a route is asked to move, and what must come of it, are pure functions.
namespace headrace::cli::verify {

/// Where rows lie in the file, or in memory.
struct RowLayout {
  std::uint64_t offset = 0;
  std::uint64_t stride = 0;
};

/// One transfer: `count` rows of `length` bytes.
struct PlannedTransfer {
  std::uint64_t length = 0;
  std::uint64_t count = 1;
  RowLayout file{};
  RowLayout memory{};
};

/// Transfers that lie apart in one file and one buffer, in order, with bytes between them that must
/// stay as they are. The last one ends the file.
struct TransferPlan {
  std::vector<PlannedTransfer> cases;
  std::uint64_t file_size = 0;
  std::uint64_t memory_size = 0;
  /// Where the file's offsets and size count from. The file has a hole before it.
  std::uint64_t file_start = 0;
};

/// Sizes and offsets at, and one byte off, the boundaries of sectors, blocks and tasks. The longest
/// case has about `longest` bytes. Only `with_rows` do any have more than one row.
[[nodiscard]] TransferPlan edge_case_plan(std::uint64_t longest, bool with_rows);

/// The contents of the source, and of the destination before and after the transfers.
struct Images {
  Bytes source;
  /// Every byte that is to be moved differs from the one it replaces.
  Bytes before;
  Bytes after;
};

/// Random bytes that depend on `seed`, so that those of another run or offset cannot pass.
[[nodiscard]] Images make_images(const TransferPlan& plan, Direction direction, std::uint64_t seed);

struct Mismatch {
  WrongByte byte;
  std::string description;
};

/// Compares the destination as it was `found`, which has the right size, with `images.after`.
[[nodiscard]] std::optional<Mismatch> find_mismatch(const TransferPlan& plan, Direction direction,
                                                    const Images& images,
                                                    std::span<const std::byte> found);

/// "4097 bytes at file offset 8191 and memory offset 8193".
[[nodiscard]] std::string describe(const TransferPlan& plan, const PlannedTransfer& moved);

/// Moves edge cases by each route, in each direction and state of the page cache, and compares
/// every byte with plain system calls. An engine whose options force a route or a cache mode gets
/// only those checks. Leaves no file behind. Throws if the folder takes no scratch file. All
/// routes but `host` use `device`, and are skipped if that is the host.
[[nodiscard]] std::vector<Result> check_routes(const std::filesystem::path& folder, Device device,
                                               std::uint64_t longest, const Engine& engine);

}  // namespace headrace::cli::verify
