#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "transfer/job/job.hpp"
#include "transfer/routes/pinned.hpp"
#include "transfer/routes/side_staging.hpp"
#include "transfer/run/conveyors.hpp"
#include "transfer/run/host_mover.hpp"
#include "transfer/run/lane.hpp"
#include "transfer/run/staging_buffer.hpp"

namespace headrace::transfer {

/// Moves chunks by every route, for one thread at a time. A failure goes to the job.
///
/// Its two slots are this thread's part of the staging ring: storage works on one while DMA works
/// on the other. They are not shared, so that no thread waits for another's.
class Mover {
 public:
  Mover(const Settings& settings, std::size_t slot_size, Conveyors& conveyors,
        SideStaging& side_staging)
      : settings_{&settings},
        slot_size_{slot_size},
        conveyors_{&conveyors},
        side_staging_{&side_staging},
        host_{settings.budget} {}

  /// Starts the claim's chunks. They may still be on their way when it returns. With `pins`, they
  /// are one run of the file, which is pinned but for an end that other threads stage.
  void move(Claim claim, bool pins) noexcept;

  /// Finishes all that is on its way.
  void drain() noexcept;

  /// A job whose chunks are on their way, if any.
  [[nodiscard]] const Job* job_in_flight() const noexcept;

 private:
  /// One chunk, or a run of them, from its start until the GPU is done with it.
  struct Slot {
    Claim claim;
    std::size_t index = 0;
    base::Clock::time_point start{};
    std::vector<Piece> pieces{};
    std::vector<Part> parts{};
    std::vector<storage::Segment> segments{};  // What passes through the slot's own memory.
    Route route = Route::staged;
    std::uint64_t bytes = 0;  // On that route: the rest went through cuFile, or is the tail.
    bool is_cached = false;
    std::optional<StreamView> conveyor{};  // If its copy is there, and not on the lane's stream.
    std::optional<PinnedWindow> window{};
    SideStaging::Tail tail{};
    std::optional<Event> done{};
  };

  void move_on_host(const Claim& claim) noexcept;
  Slot& free_slot() noexcept;
  bool start(Slot& slot, Claim& claim, bool is_pinned) noexcept;
  bool start_pinned(Slot& slot, const Claim& claim, Lane& lane);
  bool start_staged(Slot& slot, const Claim& claim, Lane& lane);
  std::optional<std::vector<Piece>> try_cufile(Slot& slot, const Claim& claim, Lane& lane);
  void queue_copies(Slot& slot, const Job& job, std::span<const Piece> pieces, std::byte* staging,
                    Lane& lane);
  void finish(Slot& slot) noexcept;
  void finish_all_but(const Job& job) noexcept;
  void abort(Slot& slot, Job& job) noexcept;

  Lane& lane_on(Device device);
  std::byte* memory_of(const Slot& slot, Device device);
  std::span<std::byte> mailbox_of(const Slot& slot, Device device);
  std::span<std::byte> step_mailbox(const Slot& slot, const Job& job);
  std::span<std::byte> route_mailbox(const Slot& slot, const Job& job);

  const Settings* settings_;
  std::size_t slot_size_;
  Conveyors* conveyors_;
  SideStaging* side_staging_;
  HostMover host_;
  StagingBuffer memory_;
  StagingBuffer landing_;  // Stands in for `memory_` until there is a GPU to pin that for.
  StagingBuffer mailboxes_;
  std::map<Device, Lane> lanes_;
  std::array<Slot, 2> slots_{Slot{.claim{}, .index = 0}, Slot{.claim{}, .index = 1}};
  std::size_t next_ = 0;
};

}  // namespace headrace::transfer
