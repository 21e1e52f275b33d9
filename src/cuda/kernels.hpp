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
/// change until the kernel has run. So are the `overflows`, if the casts are to be checked: the
/// kernel sets the flag of each run that has one.
void launch_convert(std::span<const NumberRun> runs, const Order& order, StreamView stream,
                    bool* overflows = nullptr);

enum class Repack { unpack, pack };

/// Queues the move of rows out of or into the GPU buffer `packed`. `groups` is in mapped memory,
/// and must not change until the kernel has run.
void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream);

}  // namespace headrace::cuda
