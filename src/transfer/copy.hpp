#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include <headrace/engine.hpp>
#include <headrace/stream.hpp>
#include <headrace/transfer.hpp>

#include "transfer/request/request.hpp"

namespace headrace::transfer {

/// Two ranges of one size, in any kinds of memory.
struct Copy {
  std::span<std::byte> destination;
  std::span<const std::byte> source;
};

/// Starts the copies as one transfer, after the earlier work on `stream`. Without one, each follows
/// the default stream of its GPU; between two GPUs, that is the destination's.
///
/// Throws `invalid_argument` if two sizes differ, or if a destination overlaps any other range.
[[nodiscard]] Transfer start_copies(const Engine& engine, std::span<const Copy> copies,
                                    std::optional<StreamView> stream, Caller caller);

}  // namespace headrace::transfer
