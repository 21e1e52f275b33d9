#pragma once

#include <cstddef>
#include <span>

#include "codec/block.hpp"

// The weight codec on the host. It gives the same bytes as the kernels, both ways.
namespace headrace::codec {

/// Fills `plain`, which may have any alignment, from the `code.stored_size` bytes at `stored`.
/// Whatever those hold, it touches nothing else but their padding.
[[nodiscard]] BlockFault decode(const BlockCode& code, const std::byte* stored,
                                std::span<std::byte> plain, bool verifies) noexcept;

/// Puts the padded block at the start of `stored`, which has `encoding_room`. `plain` has from 1 to
/// `block_size` bytes, which must not change meanwhile.
[[nodiscard]] BlockCode encode(std::span<const std::byte> plain, NumberLayout numbers,
                               std::byte* stored) noexcept;

}  // namespace headrace::codec
