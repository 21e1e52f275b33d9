#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/stream.hpp>

#include "cuda/kernels/parameters.hpp"

// Launchers of the built-in kernels. The first use on a GPU loads them there.
namespace headrace::cuda {

inline constexpr std::size_t crc32c_result_size = 4096;

/// Queues the checksum of GPU `memory`. `results` is mapped memory of `crc32c_result_size` bytes.
void launch_crc32c(std::span<const std::byte> memory, std::span<std::byte> results,
                   StreamView stream);

/// The remainder of `memory`, once its kernel has run.
[[nodiscard]] std::uint32_t collect_crc32c(std::span<const std::byte> memory,
                                           std::span<const std::byte> results);

enum class Repack { unpack, pack };

/// Queues the move of rows out of or into the GPU buffer `packed`. `groups` is in mapped memory,
/// and must not change until the kernel has run.
void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream);

}  // namespace headrace::cuda
