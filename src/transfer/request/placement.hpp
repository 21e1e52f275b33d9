#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include <headrace/counters.hpp>
#include <headrace/device.hpp>

#include "cuda/allocation.hpp"

namespace headrace::transfer {

/// Where the memory of a transfer is. It asks the driver once per allocation, not per extent.
class Placement {
 public:
  /// Adds a range, and gives a number for its GPU allocation; host memory is all 0. Throws if the
  /// range leaves its allocation, or is on another device than the earlier ones.
  std::uint32_t add(const std::byte* memory, std::uint64_t size, Direction direction);

  /// The GPU that holds the memory, or the host.
  [[nodiscard]] Device target() const noexcept { return target_; }

  /// The GPU whose queued work may be using the memory, which for pinned memory is not the target.
  [[nodiscard]] Device user() const noexcept { return user_; }

  /// Whether it is all `MemoryKind::device`.
  [[nodiscard]] bool is_plain_device_memory() const noexcept { return is_plain_; }

 private:
  struct Known {
    cuda::Allocation allocation;
    std::uint32_t number;
  };

  const Known& look_up(const std::byte* memory, Direction direction);

  std::map<std::uintptr_t, Known> known_;  // By the end of the range that each answers for.
  Device target_;
  Device user_;
  bool is_plain_ = true;
};

}  // namespace headrace::transfer
