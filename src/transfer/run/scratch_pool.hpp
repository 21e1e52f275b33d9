#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <headrace/device.hpp>

#include "transfer/run/staging.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer {

/// Lends memory to steps that work on batches of tasks. It frees nothing until the engine ends,
/// since the driver's free waits for every stream. It is thread-safe.
class ScratchPool {
  struct Buffers;

 public:
  /// The most tasks that the steps of all transfers keep on one GPU. One pinned run fits.
  static constexpr std::size_t most_kept = 40;

  /// One buffer, aligned to a block of storage. No queued work may use it when the lease ends.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { swap(other); }
    Lease& operator=(Lease&& other) noexcept;
    ~Lease();

    explicit operator bool() const noexcept { return owner_ != nullptr; }
    [[nodiscard]] std::span<std::byte> span() const noexcept { return memory_; }

    /// Asks to keep a task here after its slot has moved on. False if `most_kept` others are kept.
    [[nodiscard]] bool try_keep() noexcept;

   private:
    friend ScratchPool;
    Lease(Buffers& owner, std::span<std::byte> memory) noexcept : owner_{&owner}, memory_{memory} {}
    void swap(Lease& other) noexcept;

    Buffers* owner_ = nullptr;
    std::span<std::byte> memory_;
    bool is_kept_ = false;
  };

  explicit ScratchPool(const EngineSettings& settings) noexcept : settings_{&settings} {}

  /// GPU memory that holds one task.
  [[nodiscard]] Lease lend_scratch(Device device);

  /// Mapped memory for the arguments of a kernel on that GPU.
  [[nodiscard]] Lease lend_arguments(Device device);

 private:
  /// The buffers of one kind on one GPU.
  struct Buffers {
    std::mutex mutex;
    std::vector<StagingBuffer> allocations;
    std::vector<std::span<std::byte>> idle;
    std::size_t kept = 0;
  };

  [[nodiscard]] Lease lend(Location location, std::size_t size, std::size_t count_at_once);

  const EngineSettings* settings_;
  std::mutex mutex_;
  std::map<std::pair<Device, MemoryKind>, Buffers> buffers_;
};

}  // namespace headrace::transfer
