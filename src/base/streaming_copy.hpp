#pragma once

#include <cstddef>
#include <span>

namespace headrace::base {

/// Like memcpy, but where the CPU has a way, the destination passes its caches by. The bytes are
/// visible to DMA on return.
void streaming_copy(std::byte* destination, std::span<const std::byte> source) noexcept;

}  // namespace headrace::base
