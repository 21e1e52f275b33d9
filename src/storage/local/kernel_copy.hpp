#pragma once

#include <cstddef>
#include <span>

#include "storage/source.hpp"

// Copies between a file mapping and memory, made by the kernel. They cost little more than memcpy,
// but where that would raise SIGBUS or SIGSEGV they fail. A sandbox may forbid them altogether.
// Each gives 0 or an errno.
namespace headrace::storage {

/// Fills the segments from a mapping that starts at `offset` in the file.
[[nodiscard]] int copy_from_mapping(const std::byte* mapping, std::uint64_t offset,
                                    std::span<const Segment> segments);

[[nodiscard]] int copy_to_mapping(std::byte* mapping, std::span<const std::byte> memory);

}  // namespace headrace::storage
