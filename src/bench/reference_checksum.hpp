#pragma once

#include <cstdint>

#include "storage/open_file.hpp"

namespace headrace::bench {

/// The CRC-32C of the first `size` bytes, by plain reads and the CPU, to check the engine against.
[[nodiscard]] std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                               unsigned threads);

}  // namespace headrace::bench
