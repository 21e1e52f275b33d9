#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <headrace/stream.hpp>

#include "transfer/run/staging_buffer.hpp"
#include "transfer/services.hpp"

namespace headrace::transfer {

/// How a stream and the host tell each other of a queued transfer's progress. In mapped memory.
struct Flags {
  /// From the stream: 1 once it has reached the transfer, plus the chunks that it has copied.
  alignas(64) std::atomic<std::uint32_t> copied;
  /// From the host: the chunks, with no gap from the first, that storage is done with.
  alignas(64) std::atomic<std::uint32_t> served;
};

/// The staging of queued transfers. A slot serves one stream at a time, so that no stream ever
/// waits for another. Transfers on one stream run in order, and so share its slots.
class SlotPool {
 public:
  struct Slot {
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
    [[nodiscard]] const std::vector<Slot>& slots() const noexcept { return slots_; }

    /// To be held while queuing, since two transfers must not interleave on their stream.
    [[nodiscard]] std::mutex& queuing() const noexcept { return *queuing_; }

   private:
    friend SlotPool;

    SlotPool* pool_;
    unsigned long long stream_;
    Flags* flags_ = nullptr;
    std::mutex* queuing_ = nullptr;
    std::vector<Slot> slots_;
  };

  explicit SlotPool(const Settings& settings);

  /// Flags at zero and up to `wanted` slots. Null if there are no flags, or no slot of those
  /// wanted.
  [[nodiscard]] std::unique_ptr<Lease> lease(StreamView stream, std::size_t wanted);

 private:
  struct Share {
    std::vector<std::size_t> slots;
    int leases = 0;
    std::mutex queuing;
  };

  std::vector<std::size_t> reserve(Lease& lease, std::size_t wanted);
  Slot slot_at(std::size_t index, Device device);

  const Settings* settings_;

  std::mutex
      allocating_;  // Held across driver calls, and so never by a thread that feeds a stream.
  StagingBuffer flag_memory_;
  std::vector<StagingBuffer> blocks_;

  std::mutex mutex_;
  std::vector<Flags*> free_flags_;
  std::vector<std::size_t> free_slots_;         // Descending, so that the lowest go first.
  std::map<unsigned long long, Share> shares_;  // By stream.
};

}  // namespace headrace::transfer
