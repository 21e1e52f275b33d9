#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/stream.hpp>

#include "cuda/kernels/parameters.hpp"

// Launchers of the built-in kernels. The first use on a GPU loads them there.
namespace headrace::cuda {

/// Queues the tiles' remainders. They are in mapped memory, and name GPU memory.
void launch_crc(base::crc::Polynomial polynomial, std::span<CrcTile> tiles, StreamView stream);

/// Queues the conversion of runs that share an order. They are in mapped memory, and must not
/// change until the kernel has run.
void launch_convert(std::span<const NumberRun> runs, const Order& order, StreamView stream);

enum class Repack { unpack, pack };

/// Queues the move of rows out of or into the GPU buffer `packed`. `groups` is in mapped memory,
/// and must not change until the kernel has run.
void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream);

}  // namespace headrace::cuda
