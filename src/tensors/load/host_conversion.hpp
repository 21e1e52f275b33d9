#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/kernels/parameters.hpp"

namespace headrace::tensors {

/// What the convert kernel does, on this thread: `stored` holds an array's numbers from
/// `first_index` on, and its very first goes to `origin`. Either side may be unaligned.
/// With `checks`, it gives whether any number overflows.
bool convert_on_host(cuda::Conversion conversion, std::span<const std::byte> stored,
                     std::uint64_t first_index, std::byte* origin, const cuda::Order& order,
                     bool checks = false);

}  // namespace headrace::tensors
