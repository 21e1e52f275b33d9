#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "storage/local/open_file.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/run/staging_buffer.hpp"
#include "transfer/services.hpp"

namespace headrace::transfer {

/// Threads that stage the end of a run while a mover pins the rest. Threads may share one.
///
/// They never call the driver, whose lock the pinning holds nearly all the time. The mover queues
/// the copies of both parts.
class SideStaging {
  struct Bay;

 public:
  /// The last chunks of a run, in one of the two buffers. Letting go of it calls off the reads that
  /// have not begun and awaits the others. No DMA may be using the buffer by then.
  class Tail {
   public:
    Tail() = default;

    explicit operator bool() const noexcept { return bay_ != nullptr; }
    [[nodiscard]] std::size_t chunks() const noexcept { return chunks_; }
    [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }

    /// Joins in the reading, and gives the bytes when all are there. Throws what a read threw.
    [[nodiscard]] std::byte* finish();

   private:
    friend SideStaging;

    struct Release {
      SideStaging* owner;
      void operator()(Bay* bay) const noexcept;
    };

    std::unique_ptr<Bay, Release> bay_{nullptr, {}};
    std::size_t chunks_ = 0;
    std::uint64_t bytes_ = 0;
  };

  explicit SideStaging(const Settings& settings) : settings_{&settings} {}
  SideStaging(const SideStaging&) = delete;
  SideStaging& operator=(const SideStaging&) = delete;
  ~SideStaging();

  /// Starts on the share of `run` that takes as long as pinning the rest; never on all of it. The
  /// tail is empty if the run is short, or if both buffers are in use.
  [[nodiscard]] Tail start(const storage::OpenFile& file, std::span<const Chunk> run,
                           Device device);

 private:
  struct Bay {
    bool is_taken = false;
    StagingBuffer memory;
    const storage::OpenFile* file = nullptr;
    storage::Segment unread{};
    std::size_t readers = 0;
    std::exception_ptr error;
  };

  [[nodiscard]] Tail take_bay();
  void read_some(Bay& bay, std::unique_lock<std::mutex>& lock) noexcept;
  void work();

  const Settings* settings_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable read_;
  std::array<Bay, 2> bays_;  // One is filled while the other crosses the link.
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace headrace::transfer
