#pragma once

#include <cstddef>
#include <map>
#include <mutex>

#include <headrace/buffer.hpp>

namespace headrace::cuda {

/// Keeps freed memory for the next allocation, since pinning memory is slow, and the driver's free
/// waits for every stream. Unlike other allocators, it hands out memory that queued work may still
/// use, so whoever fills it must follow that work's stream.
///
/// On a device it never has more blocks than were once in use together. Threads may share one.
class Recycler final : public Allocator {
 public:
  Recycler() = default;
  /// It keeps at most `most_idle` blocks that are not in use.
  explicit Recycler(std::size_t most_idle) noexcept : most_idle_{most_idle} {}

  [[nodiscard]] void* allocate(std::size_t size, Location location) override;
  void deallocate(void* pointer, std::size_t size, Location location) noexcept override;

  /// Returns whether an allocation would keep all blocks together within `limit`, and frees the
  /// idle ones if that is what it takes.
  [[nodiscard]] bool make_room(std::size_t size, Location location, std::size_t limit);

  /// The bytes of all blocks, in use or idle.
  [[nodiscard]] std::size_t size();

  /// Frees the idle blocks.
  void trim() noexcept;

  /// Frees the idle blocks, and from then on each that comes back.
  void close() noexcept;

 private:
  using Blocks = std::map<const void*, Buffer>;

  /// An idle block there that is large enough, or else the smallest. The caller holds the lock.
  [[nodiscard]] const Buffer* find_idle(std::size_t size, Location location) const;

  std::mutex mutex_;  // Never held while memory is allocated or freed.
  std::size_t most_idle_ = 4;
  Blocks idle_;
  Blocks lent_;
};

}  // namespace headrace::cuda
