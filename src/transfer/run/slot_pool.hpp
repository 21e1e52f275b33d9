#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <headrace/stream.hpp>

#include "transfer/run/staging.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer {

/// How a stream and the host tell each other of a queued transfer's progress. In mapped memory.
struct Flags {
  /// From the stream: 1 once it has reached the transfer, plus the tasks that it has copied.
  alignas(64) std::atomic<std::uint32_t> copied;
  /// From the host: the tasks, with no gap from the first, that storage is done with.
  alignas(64) std::atomic<std::uint32_t> served;
};

/// The staging of queued transfers. A slot serves one stream at a time, so that no stream ever
/// waits for another. Transfers on one stream run in order, and so share its slots.
class SlotPool {
 public:
  struct QueueSlot {
    std::byte* memory;
    std::size_t block;  ///< Slots of one block are in one allocation.
  };

  /// One transfer's use of the pool. Letting go of it never calls or waits for the driver.
  class Lease {
   public:
    Lease(SlotPool& pool, unsigned long long stream) noexcept : pool_{&pool}, stream_{stream} {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    [[nodiscard]] Flags& flags() const noexcept { return *flags_; }
    [[nodiscard]] const std::vector<QueueSlot>& slots() const noexcept { return slots_; }

    /// To be held while queuing, since two transfers must not interleave on their stream.
    [[nodiscard]] std::mutex& queuing() const noexcept { return *queuing_; }

   private:
    friend SlotPool;

    SlotPool* pool_;
    unsigned long long stream_;
    Flags* flags_ = nullptr;
    std::mutex* queuing_ = nullptr;
    std::vector<QueueSlot> slots_;
  };

  explicit SlotPool(const EngineSettings& settings);

  /// Leases flags that are zero, and up to `wanted` slots. Gives null if no flags are free, or if
  /// slots are wanted and none is free.
  [[nodiscard]] std::unique_ptr<Lease> lease(StreamView stream, std::size_t wanted);

 private:
  struct StreamSlots {
    std::vector<std::size_t> slots;
    int leases = 0;
    std::mutex queuing;
  };

  std::vector<std::size_t> reserve(Lease& lease, std::size_t wanted);
  QueueSlot slot_at(std::size_t index, Device device);

  const EngineSettings* settings_;

  std::mutex allocating_;  // Held across driver calls, so no feeder may take it.
  StagingBuffer flag_memory_;
  std::vector<StagingBuffer> blocks_;

  std::mutex mutex_;
  std::vector<Flags*> free_flags_;
  std::vector<std::size_t> free_slots_;               // Descending, so that the lowest go first.
  std::map<unsigned long long, StreamSlots> shares_;  // By stream.
};

}  // namespace headrace::transfer
