#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "transfer/job/job.hpp"
#include "transfer/routes/copies.hpp"
#include "transfer/run/host_mover.hpp"
#include "transfer/run/staging.hpp"

namespace headrace::transfer {

/// For each GPU, the one stream on which all workers queue the copies of long cached reads.
///
/// DMA is slow from a core's own cache, where a slot lies until its worker has filled the next. On
/// one stream, the slots cross PCIe in the order in which they were filled. It is thread-safe.
class SharedStreams {
 public:
  [[nodiscard]] StreamView to(Device device) {
    const std::scoped_lock lock{mutex_};
    return streams_.try_emplace(device, device).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Device, Stream> streams_;
};

/// Moves tasks by the route that their job's router gives, for one thread at a time. A failure goes
/// to the job.
///
/// It has two slots, so that storage works on one while DMA works on the other. They are not
/// shared, so no thread waits for another's.
class Mover {
 public:
  Mover(const EngineSettings& settings, SharedStreams& shared_streams)
      : settings_{&settings}, shared_streams_{&shared_streams}, host_{settings.budget} {}

  /// Starts the claim's tasks. They may still be on their way when it returns.
  void move(Claim claim) noexcept;

  /// Finishes all that is on its way.
  void drain() noexcept;

  /// Finishes the one of its slots that was started first.
  void finish_oldest() noexcept;

  /// A job whose tasks are on their way, if any.
  [[nodiscard]] const Job* job_in_flight() const noexcept;

 private:
  /// One task, or a pinned run of tasks, from its start until the GPU is done with it.
  struct StagingSlot {
    Claim claim;
    std::size_t index = 0;
    base::Clock::time_point start{};
    std::vector<Piece> pieces{};
    std::vector<Part> parts{};
    std::vector<storage::Segment> segments{};  // What passes through the slot's own memory.
    Route route = Route::staged;
    std::uint64_t bytes = 0;  // Those on that route. Any others went through cuFile.
    bool is_cached = false;
    bool is_filled = false;  // Whether its task has been read already, as part of a run.
    std::optional<StreamView> stream{};  // The worker's stream, or the shared one.
    std::optional<storage::PinnedWindow> window{};
    std::optional<Event> done{};
  };

  void move_on_host(const Claim& claim) noexcept;
  void move_streamed(Claim claim) noexcept;
  void start(StagingSlot& slot, Claim claim) noexcept;
  void pin(StagingSlot& slot, const Claim& claim) noexcept;
  void start_pinned(StagingSlot& slot, Job& job);
  void start_task(StagingSlot& slot, const Claim& claim);
  std::vector<Piece> move_blocks_by_cufile(StagingSlot& slot, const Claim& claim);
  void stage(StagingSlot& slot, const Claim& claim, std::span<const Piece> pieces,
             std::byte* staging);
  void finish(StagingSlot& slot) noexcept;
  void finish_all_but(const Job& job) noexcept;
  void abort(StagingSlot& slot, Job& job) noexcept;

  WorkerStream& worker_on(Device device);
  std::byte* memory_of(const StagingSlot& slot, Device device);
  std::span<std::byte> arguments_of(const StagingSlot& slot, Device device);
  std::span<std::byte> step_arguments(const StagingSlot& slot, const Job& job);
  std::span<std::byte> route_arguments(const StagingSlot& slot, const Job& job);

  const EngineSettings* settings_;
  SharedStreams* shared_streams_;
  HostMover host_;
  StagingBuffer memory_;
  StagingBuffer host_scratch_;  // Serves until there is a GPU to pin `memory_` for.
  StagingBuffer arguments_;
  std::map<Device, WorkerStream> workers_;
  std::array<StagingSlot, 2> slots_{StagingSlot{.claim{}, .index = 0},
                                    StagingSlot{.claim{}, .index = 1}};
  std::size_t next_ = 0;
};

}  // namespace headrace::transfer
