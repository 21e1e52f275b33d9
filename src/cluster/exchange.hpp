#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "cluster/agreement.hpp"

namespace headrace::cluster {

/// Bytes that a rank sends. On that rank `memory` is where they lie. On the others it is where they
/// go, or null if they are not wanted.
struct Run {
  std::byte* memory = nullptr;
  std::uint64_t size = 0;
};

using Runs = std::vector<Run>;

/// Sends each rank's runs to the others, in rounds, through two buffers of bounded size. One round
/// is unpacked while the next is shared. It ends with a barrier, and then nothing touches the
/// memory.
///
/// `gpu` is one that holds some of the memory, if any does. `prepare` runs before each
/// round, with the number of this rank's bytes that must be ready.
void exchange(Agreement& agreement, std::span<const Runs> by_rank, Device gpu,
              const std::function<void(std::uint64_t)>& prepare);

/// Waits for the earlier work on `stream`, or without one on the default stream of `gpu`.
void follow(std::optional<StreamView> stream, Device gpu);

}  // namespace headrace::cluster
