#pragma once

#include <memory>
#include <span>

#include "transfer/step.hpp"

namespace headrace::transfer {

/// Computes `Report::crc32c` of the memory of a packed extent list.
[[nodiscard]] std::unique_ptr<Step> checksum_step(std::span<const std::byte> memory);

}  // namespace headrace::transfer
