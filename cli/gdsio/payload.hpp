#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// The bytes that gdsio's -V writes, so that either program can verify the other's files: records of
// 16 bytes, each "GDSCHK0\0" and then the file offset of its second half.
namespace headrace::bench::gdsio {

void fill_pattern(std::span<std::byte> memory, std::uint64_t file_offset) noexcept;

/// The file offset of the first byte that differs from the pattern.
[[nodiscard]] std::optional<std::uint64_t> find_mismatch(std::span<const std::byte> memory,
                                                         std::uint64_t file_offset) noexcept;

}  // namespace headrace::bench::gdsio
