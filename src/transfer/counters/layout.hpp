#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <headrace/counters.hpp>

#include "transfer/routes/route_names.hpp"

// The memory in which a process shows its counters to others. Programs built at different times
// read it, so any change here, and any new route, needs a new `version`. The header never changes.
namespace headrace::transfer::counter_layout {

inline constexpr const char* memfd_name = "headrace-counters";
inline constexpr std::array<char, 8> magic{'h', 'e', 'a', 'd', 'r', 'a', 'c', 'e'};
inline constexpr std::uint32_t version = 3;

inline constexpr std::size_t device_count = 65;  ///< The host, and then each GPU.

/// What one route has done in one direction. Every number only grows. The operations are the sum of
/// either histogram.
struct alignas(64) Row {
  std::uint64_t bytes;
  std::uint64_t errors;
  std::uint64_t nanoseconds;
  Histogram size_bytes;
  Histogram latency_nanoseconds;
};

struct Block {
  /// Names a GPU, whose index differs between processes. It is padded with zeros.
  std::array<char, 64> pci_address;
  std::array<std::array<Row, 2>, route_count> rows;  ///< By route and direction.
};

struct alignas(64) Header {
  std::array<char, 8> magic;
  std::uint32_t version;
  /// The ID that the process has in its own namespace. A forked child holds its parent's descriptor
  /// too.
  std::int32_t process;
};

struct Table {
  Header header;
  std::array<Block, device_count> blocks;
};

static_assert(sizeof(Table) == 644'864, "this is another layout, so it needs another version");

[[nodiscard]] constexpr std::size_t block_of(Device device) noexcept {
  return device.is_host() ? 0 : static_cast<std::size_t>(device.index()) + 1;
}

[[nodiscard]] constexpr Device device_of(std::size_t block) noexcept {
  return block == 0 ? Device::host() : Device::cuda(static_cast<int>(block) - 1);
}

[[nodiscard]] inline Row& row_of(Block& block, Route route, Direction direction) noexcept {
  return block.rows[static_cast<std::size_t>(route)][static_cast<std::size_t>(direction)];
}

/// A copy of the row, to which others may add meanwhile.
[[nodiscard]] Row total_of(Row& row) noexcept;

/// An entry for each row that has been used. Others may add to the block meanwhile.
[[nodiscard]] std::vector<Counters> used_rows(Block& block, Device device);

}  // namespace headrace::transfer::counter_layout
