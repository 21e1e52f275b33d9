#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>

#include "tensors/save/plan.hpp"

namespace headrace::tensors {

[[nodiscard]] std::uint64_t snapshot_size(const SavePlan& plan);

/// Copies the tensors to host memory, after the earlier work on the stream, and points the plan at
/// the copies. Waits until the memory of all snapshots fits in `limit`, which this one alone must.
/// For a compressed save, the tensors on GPUs are encoded on their way.
[[nodiscard]] Buffer take_snapshot(SavePlan& plan, std::uint64_t limit, const SaveOptions& options,
                                   const Engine& engine);

/// Copies of tensors, for a caller that saves them itself.
struct Snapshot {
  Buffer memory;
  std::vector<std::uint64_t> offsets;  ///< Of each tensor, aligned for its type.
};

/// As `take_snapshot`, but with no limit: the earlier snapshots may be the caller's own.
[[nodiscard]] Snapshot snapshot_of(std::span<const TensorWrite> tensors, const SaveOptions& options,
                                   const Engine& engine);

/// The bytes of this process's snapshots, with those that are kept for the next ones.
[[nodiscard]] std::uint64_t snapshot_memory();

}  // namespace headrace::tensors
