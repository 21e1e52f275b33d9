#pragma once

#include <cstddef>
#include <map>
#include <mutex>

#include <headrace/buffer.hpp>

namespace headrace::compute {

/// Keeps freed memory for the next allocation, since the driver's own free waits for every stream
/// and would end all overlap. Unlike other allocators it hands out memory that queued work may
/// still use, so whoever fills it must follow that work's stream.
///
/// On a device it never has more blocks than were once in use together. Threads may share one.
class Recycler final : public Allocator {
 public:
  [[nodiscard]] void* allocate(std::size_t size, Location location) override;
  void deallocate(void* pointer, std::size_t size, Location location) noexcept override;

  /// Frees the idle blocks, and from now on each that comes back.
  void close() noexcept;

 private:
  using Blocks = std::map<const void*, Buffer>;

  /// One that is large enough, or else the smallest, or none.
  [[nodiscard]] Blocks::node_type take_idle(std::size_t size, Location location);

  std::mutex mutex_;  // Never held while memory is allocated or freed.
  std::size_t most_idle_ = 4;
  Blocks idle_;
  Blocks lent_;
};

}  // namespace headrace::compute
