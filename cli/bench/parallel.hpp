#pragma once

#include <cstdint>
#include <functional>

#include "storage/local/blocks.hpp"

namespace headrace::bench {

/// Shares `size` bytes out to `threads` threads in ranges of `step`, and gives the seconds from
/// when all have started until the last range is done. Throws the first error of `visit`, which
/// gets the thread's number and a range.
double time_in_parallel(unsigned threads, std::uint64_t size, std::uint64_t step,
                        const std::function<void(unsigned, storage::Range)>& visit);

}  // namespace headrace::bench
