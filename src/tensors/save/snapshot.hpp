#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include <headrace/buffer.hpp>

#include "tensors/save/plan.hpp"

namespace headrace::tensors {

/// What a copy of a plan's tensors needs.
struct SnapshotNeeds {
  std::uint64_t size = 0;
  Device pinned_for{};  ///< One of the GPUs that hold tensors, if any does.
};

[[nodiscard]] SnapshotNeeds needs_of(const SavePlan& plan);

/// Copies the tensors, after the earlier work on the stream, and points the plan at the copies.
void take_snapshot(SavePlan& plan, std::span<std::byte> memory, std::optional<StreamView> stream,
                   unsigned threads);

/// Keeps snapshots' memory for the next ones, since pinning it takes far longer than filling it.
/// Threads may share one.
class SnapshotPool {
 public:
  /// Memory, and its place in the pool's books.
  class Lease {
   public:
    Lease(SnapshotPool& pool, std::uint64_t size, Buffer buffer) noexcept;
    Lease(Lease&& other) noexcept;
    Lease& operator=(Lease&&) = delete;
    ~Lease();

    [[nodiscard]] Buffer& buffer() noexcept { return buffer_; }

   private:
    SnapshotPool* pool_;
    std::uint64_t size_;
    Buffer buffer_;
  };

  /// Nothing while the leases that are out leave too little of `limit`.
  [[nodiscard]] std::optional<Lease> try_lease(SnapshotNeeds needs, std::uint64_t limit);

  /// Frees what is not in use.
  void trim();

  /// In use or kept.
  [[nodiscard]] std::uint64_t size();

 private:
  std::mutex mutex_;
  std::uint64_t leased_ = 0;
  std::vector<Buffer> idle_;
};

}  // namespace headrace::tensors
