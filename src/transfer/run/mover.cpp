#include "transfer/run/mover.hpp"

#include <utility>

#include "cuda/ordering.hpp"
#include "transfer/gds/gds.hpp"
#include "transfer/plan/segments.hpp"
#include "transfer/routes/choice.hpp"
#include "transfer/routes/packed.hpp"
#include "transfer/routes/staged.hpp"

namespace headrace::transfer {
namespace {

bool needs_kernel(Route forced, std::span<const Piece> pieces) noexcept {
  return staging_route(forced, pieces) == Route::packed && !is_one_run_of_memory(pieces);
}

void copy_run(const Job& job, std::span<const Chunk> chunks, std::byte* from, Lane& lane) {
  std::vector<Piece> pieces;
  pieces_of(job.request().extents(), chunks, pieces);
  copy_staged(Direction::read, pieces, from, lane.stream());
}

}  // namespace

void Mover::move(Claim claim, bool pins) noexcept {
  Job& job = claim.job();
  if (job.target().is_host()) return move_on_host(claim);
  if (pins && start(free_slot(), claim, true)) return;
  if (claim.chunks().size() > 1 && start(free_slot(), claim, false)) return;
  while (claim && !job.outcome().has_failed()) {
    Claim one = claim.take_first();
    start(free_slot(), one, false);
  }
}

void Mover::drain() noexcept {
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (Slot& slot = slots_[(next_ + i) % slots_.size()]; slot.claim) finish(slot);
  }
}

const Job* Mover::job_in_flight() const noexcept {
  for (const Slot& slot : slots_) {
    if (slot.claim) return &slot.claim.job();
  }
  return nullptr;
}

/// Comes before whatever may be slow, or another job's last chunk could sit finished but unreported
/// behind it. A cached read goes ahead without, since empty slots leave the link idle.
void Mover::finish_all_but(const Job& job) noexcept {
  for (Slot& slot : slots_) {
    if (slot.claim && &slot.claim.job() != &job) finish(slot);
  }
}

void Mover::move_on_host(const Claim& claim) noexcept try {
  drain();
  if (!claim.job().request().needs_landing()) return host_.move(claim, nullptr);
  if (!memory_ && !landing_) landing_ = {settings_->budget.chunk_size, {}, nullptr};
  host_.move(claim, (memory_ ? memory_ : landing_).span().data());
} catch (...) {
  claim.job().fail(std::current_exception(), Route::host);
}

Mover::Slot& Mover::free_slot() noexcept {
  Slot& slot = slots_[next_];
  if (slot.claim) finish(slot);
  return slot;
}

/// Gives whether the claim has passed to the slot.
bool Mover::start(Slot& slot, Claim& claim, bool is_pinned) noexcept {
  Job& job = claim.job();
  if (job.outcome().has_failed()) return false;
  slot.start = base::Clock::now();
  slot.route = is_pinned ? Route::pinned : Route::staged;
  slot.conveyor.reset();
  try {
    Lane& lane = lane_on(job.target());
    if (!slot.done || slot.done->device() != job.target()) slot.done.emplace(job.target());
    pieces_of(job.request().extents(), claim.chunks(), slot.pieces);
    if (!(is_pinned ? start_pinned(slot, claim, lane) : start_staged(slot, claim, lane))) {
      return false;
    }
    const StreamView stream = slot.conveyor.value_or(lane.stream());
    if (Step* step = job.request().chunk_step();
        step != nullptr && !job.request().steps_on_copy()) {
      parts_of(slot.pieces, step->delivers() ? lane.scratch() : nullptr, slot.parts);
      step->launch(slot.parts, step_mailbox(slot, job), stream);
    }
    slot.done->record(stream);
    slot.claim = std::move(claim);
    next_ = (next_ + 1) % slots_.size();
    return true;
  } catch (...) {
    abort(slot, job);
    return false;
  }
}

bool Mover::start_pinned(Slot& slot, const Claim& claim, Lane& lane) {
  Job& job = claim.job();
  finish_all_but(job);
  const auto chunks = claim.chunks();
  const storage::OpenFile& file = job.request().sources()[chunks.front().source].local()->file();
  const storage::Range run{chunks.front().offset, count_bytes(slot.pieces)};
  const TraceRange trace{"pin", run.length};
  slot.is_cached = storage::page_cache::holds(file, run);
  try {
    if (job.forced_route() != Route::pinned) {
      slot.tail = side_staging_->start(file, chunks, job.target());
    }
    slot.bytes = run.length - slot.tail.bytes();
    slot.window.emplace(file, storage::Range{run.offset, slot.bytes}, job.target());
  } catch (const Error& error) {
    slot.tail = {};
    job.router().give_up_pinning(error);
    return false;
  }
  // Unpinning waits for all copies. So the last window, whose copy has hidden this pinning, goes
  // before the next copy starts.
  drain();
  const std::size_t in_window = chunks.size() - slot.tail.chunks();
  copy_run(job, chunks.first(in_window), slot.window->data(), lane);
  if (slot.tail) copy_run(job, chunks.subspan(in_window), slot.tail.finish(), lane);
  return true;
}

/// Takes several chunks only for the conveyor, since the lane's scratch holds just one.
bool Mover::start_staged(Slot& slot, const Claim& claim, Lane& lane) {
  Job& job = claim.job();
  const Chunk& first = claim.chunks().front();
  std::span<const Piece> pieces = slot.pieces;
  const bool is_run = claim.chunks().size() > 1;
  if (is_run && (first.offset % storage::block_size) + count_bytes(pieces) > slot_size_)
    return false;
  std::byte* const memory = memory_of(slot, job.target());
  std::byte* staging = segments_packed(pieces, memory, slot.segments);
  slot.is_cached = job.router().is_cached(first.source, slot.segments);
  if (slot.is_cached && job.suits_conveyor() && !needs_kernel(job.forced_route(), pieces)) {
    slot.conveyor = conveyors_->to(job.target());
  } else if (is_run) {
    return false;
  }
  if (!slot.is_cached) finish_all_but(job);

  const auto edges = slot.is_cached ? std::nullopt : try_cufile(slot, claim, lane);
  if (edges) {
    pieces = *edges;
    staging = segments_packed(pieces, memory, slot.segments);
  }
  slot.route = staging_route(job.forced_route(), pieces);
  slot.bytes = count_bytes(pieces);
  if (job.request().steps_on_copy()) parts_of(pieces, staging, slot.parts);
  if (pieces.empty()) return true;
  if (job.direction() == Direction::read) host_.access(claim, slot.segments, slot.is_cached);
  queue_copies(slot, job, pieces, staging, lane);
  return true;
}

void Mover::queue_copies(Slot& slot, const Job& job, std::span<const Piece> pieces,
                         std::byte* staging, Lane& lane) {
  if (job.is_indirect()) {
    const Piece whole{.memory = lane.scratch(), .length = slot.bytes};
    copy_staged(Direction::read, {&whole, 1}, staging, lane.stream());
  } else if (needs_kernel(job.forced_route(), pieces)) {
    copy_packed(job.direction(), pieces, staging, route_mailbox(slot, job), lane);
  } else {
    copy_staged(job.direction(), pieces, staging, slot.conveyor.value_or(lane.stream()));
  }
}

/// Gives what is left of the chunk, or nothing if cuFile had no part in it.
std::optional<std::vector<Piece>> Mover::try_cufile(Slot& slot, const Claim& claim, Lane& lane) {
  Job& job = claim.job();
  const Chunk& chunk = claim.chunks().front();
  const auto path = job.router().cufile_path(chunk.source);
  if (!path) return std::nullopt;
  slot.route = path->route;
  try {
    const TraceRange trace{"cufile", chunk.bytes};
    auto edges = move_by_cufile(*path, job.request(), slot.pieces, route_mailbox(slot, job), lane);
    job.count(path->route, chunk.bytes - count_bytes(edges), false, slot.start);
    return edges;
  } catch (const Error& error) {
    cuda::quiesce(lane.stream());
    job.router().give_up_cufile(chunk.source, error);
    job.count_error(path->route);
    return std::nullopt;
  }
}

void Mover::finish(Slot& slot) noexcept {
  const Claim claim = std::move(slot.claim);
  Job& job = claim.job();
  try {
    cuda::await(*slot.done);
    slot.window.reset();
    const std::uint64_t tail_bytes = std::exchange(slot.tail, {}).bytes();
    if (job.outcome().has_failed()) return;
    if (job.direction() == Direction::write) host_.access(claim, slot.segments, false);
    if (job.request().steps_on_copy()) {
      job.request().chunk_step()->run(slot.parts);
    } else if (Step* step = job.request().chunk_step()) {
      step->collect(slot.parts, step_mailbox(slot, job), lane_on(job.target()).stream());
    }
    job.count(slot.route, slot.bytes, slot.is_cached, slot.start);
    job.count(Route::staged, tail_bytes, slot.is_cached, slot.start);
  } catch (...) {
    abort(slot, job);
  }
}

/// Called in a handler. What was queued before the failure must end before the claim is let go.
void Mover::abort(Slot& slot, Job& job) noexcept {
  job.fail(std::current_exception(), slot.route);
  if (const auto lane = lanes_.find(job.target()); lane != lanes_.end()) {
    cuda::quiesce(lane->second.stream());
  }
  if (slot.conveyor) cuda::quiesce(*slot.conveyor);
  slot.window.reset();
  slot.tail = {};
}

Lane& Mover::lane_on(Device device) {
  return lanes_.try_emplace(device, device, *settings_).first->second;
}

std::byte* Mover::memory_of(const Slot& slot, Device device) {
  if (!memory_) {
    landing_ = {};
    memory_ = {
        slots_.size() * slot_size_, {MemoryKind::mapped, device}, settings_->options.allocator};
  }
  return &memory_.span()[slot.index * slot_size_];
}

std::span<std::byte> Mover::mailbox_of(const Slot& slot, Device device) {
  const std::size_t size = settings_->budget.mailbox_size();
  if (!mailboxes_) {
    mailboxes_ = {slots_.size() * size, {MemoryKind::mapped, device}, settings_->options.allocator};
  }
  return mailboxes_.span().subspan(slot.index * size, size);
}

/// A step that delivers has no route's kernel before it, and gets the whole mailbox.
std::span<std::byte> Mover::step_mailbox(const Slot& slot, const Job& job) {
  const auto whole = mailbox_of(slot, job.target());
  return job.request().is_indirect() ? whole : whole.first(settings_->budget.step_mailbox_size());
}

std::span<std::byte> Mover::route_mailbox(const Slot& slot, const Job& job) {
  return mailbox_of(slot, job.target()).subspan(settings_->budget.step_mailbox_size());
}

}  // namespace headrace::transfer
