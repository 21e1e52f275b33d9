#pragma once

#include <cstdint>

#include <headrace/buffer.hpp>

namespace headrace::bench {

/// A buffer that is about to be filled to its end. Host memory that is not there to be had is
/// refused now, as GPU memory is, and not later by the kernel killing the process.
[[nodiscard]] Buffer allocate_within_means(std::uint64_t size, Device device);

}  // namespace headrace::bench
