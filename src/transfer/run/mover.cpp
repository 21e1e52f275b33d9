#include "transfer/run/mover.hpp"

#include <algorithm>
#include <utility>

#include "cuda/driver.hpp"
#include "cuda/ordering.hpp"
#include "storage/local/page_cache.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/routes/choice.hpp"
#include "transfer/routes/copies.hpp"

namespace headrace::transfer {

void Mover::move(Claim claim) noexcept {
  Job& job = claim.job();
  if (job.target().is_host()) return move_on_host(claim);
  if (claim.tasks().size() > 1 &&
      job.request().sources()[claim.tasks().front().source].traits().can_stream) {
    return move_streamed(std::move(claim));
  }
  while (claim) {
    StagingSlot& slot = slots_[next_];
    if (slot.claim) finish(slot);
    slot.start = base::Clock::now();
    const bool is_pinned = job.router().is_pinned_already();
    if (job.router().pins() && !is_pinned) pin(slot, claim);
    if (job.outcome().has_failed()) return slot.window.reset();
    start(slot, slot.window || is_pinned ? std::exchange(claim, {}) : claim.take_first());
  }
}

void Mover::drain() noexcept {
  while (job_in_flight() != nullptr) finish_oldest();
}

void Mover::finish_oldest() noexcept {
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (StagingSlot& slot = slots_[(next_ + i) % slots_.size()]; slot.claim) return finish(slot);
  }
}

const Job* Mover::job_in_flight() const noexcept {
  for (const StagingSlot& slot : slots_) {
    if (slot.claim) return &slot.claim.job();
  }
  return nullptr;
}

/// This comes before whatever may be slow. Otherwise another job's last task could wait behind it,
/// finished but unreported. A cached read skips this, since empty slots leave PCIe idle.
void Mover::finish_all_but(const Job& job) noexcept {
  for (StagingSlot& slot : slots_) {
    if (slot.claim && &slot.claim.job() != &job) finish(slot);
  }
}

void Mover::move_on_host(const Claim& claim) noexcept try {
  drain();
  if (!claim.job().request().needs_host_scratch()) return host_.move(claim, nullptr);
  if (!memory_ && !host_scratch_) host_scratch_ = {settings_->budget.task_size, {}, nullptr};
  host_.move(claim, (memory_ ? memory_ : host_scratch_).span().data());
} catch (...) {
  claim.job().fail(std::current_exception(), Route::host);
}

/// Reads a run of tasks with one request, and starts each as soon as it has filled its slot. The
/// last one stays in the claim until the request has ended, which keeps the source alive.
void Mover::move_streamed(Claim claim) noexcept {
  Job& job = claim.job();
  std::size_t filled = 0;
  auto since = base::Clock::now();
  const auto start_filled = [&] {
    StagingSlot& slot = slots_[next_];
    slot.start = std::exchange(since, base::Clock::now());
    slot.is_filled = true;
    start(slot, claim.take_first());
    slot.is_filled = false;
    filled = 0;
  };
  const auto fill = [&](std::span<const std::byte> bytes) {
    while (!bytes.empty() && !job.outcome().has_failed()) {
      StagingSlot& slot = slots_[next_];
      if (slot.claim) finish(slot);
      const Task& task = claim.tasks().front();
      const auto part = bytes.first(std::min<std::size_t>(bytes.size(), task.bytes - filled));
      std::ranges::copy(part, packed_start(memory_of(slot, job.target()), task.offset) + filled);
      bytes = bytes.subspan(part.size());
      filled += part.size();
      if (filled == task.bytes && claim.tasks().size() > 1) start_filled();
    }
  };
  finish_all_but(job);
  try {
    host_.stream(claim, fill);
  } catch (...) {
    job.fail(std::current_exception(), Route::staged);
  }
  if (!job.outcome().has_failed()) start_filled();
}

/// Gives the slot a window onto the claim's run of the file. If the driver refuses, the router
/// gives up the route.
void Mover::pin(StagingSlot& slot, const Claim& claim) noexcept try {
  Job& job = claim.job();
  finish_all_but(job);
  const Task& first = claim.tasks().front();
  const auto file = job.request().sources()[first.source].local()->open();
  const storage::Range run = file_runs(claim.tasks()).front().range;
  const TraceRange trace{"pin", run.length};
  slot.is_cached = storage::page_cache::holds(*file, run);
  try {
    slot.window.emplace(*file, run, job.target());
  } catch (const Error& error) {
    return job.router().give_up_pinning(error);
  }
  // Unpinning waits for all copies. So the previous window, whose copy ran during this pinning, is
  // let go before the next copy starts.
  drain();
} catch (...) {
  claim.job().fail(std::current_exception(), Route::pinned);
}

/// Queues the GPU's part of the work, and keeps the claim in the slot until that is done.
void Mover::start(StagingSlot& slot, Claim claim) noexcept {
  Job& job = claim.job();
  slot.route = slot.window || job.router().is_pinned_already() ? Route::pinned : Route::staged;
  slot.stream.reset();
  try {
    WorkerStream& worker = worker_on(job.target());
    slot.stream = worker.stream();
    if (!slot.done || slot.done->device() != job.target()) slot.done.emplace(job.target());
    pieces_of(job.request().extents(), claim.tasks(), slot.pieces);
    if (Step* step = job.request().step()) step->place(slot.pieces, job.target());
    if (slot.route == Route::pinned) {
      start_pinned(slot, job);
    } else {
      start_task(slot, claim);
    }
    if (Step* step = job.request().task_step(); step != nullptr && !job.request().steps_on_copy()) {
      const bool is_in_scratch = job.request().needs_worker_scratch();
      parts_of(slot.pieces, is_in_scratch ? worker.scratch() : nullptr, slot.parts);
      step->launch(slot.parts, step_arguments(slot, job), *slot.stream);
    }
    slot.done->record(*slot.stream);
    slot.claim = std::move(claim);
    next_ = (next_ + 1) % slots_.size();
  } catch (...) {
    abort(slot, job);
  }
}

/// The route `pinned`: DMA from the slot's window, or with pages or memory that are pinned already.
void Mover::start_pinned(StagingSlot& slot, Job& job) {
  const Direction direction = job.direction();
  slot.bytes = count_bytes(slot.pieces);
  if (job.reads_pinned_pages()) {
    // The worker's own stream is left to the step, whose kernels then run beside the next copies.
    slot.stream = shared_streams_->to(job.target());
    slot.is_cached = true;
    return copy_from_pinned_pages(job.request().sources(), slot.pieces, *slot.stream);
  }
  if (slot.window) return copy_staged(direction, slot.pieces, slot.window->data(), *slot.stream);
  for (const Piece& piece : slot.pieces) {
    copy_staged(direction, {&piece, 1}, cuda::as_pointer(piece.offset), *slot.stream);
  }
}

void Mover::start_task(StagingSlot& slot, const Claim& claim) {
  Job& job = claim.job();
  std::byte* const memory = memory_of(slot, job.target());
  std::byte* const staging = segments_packed(slot.pieces, memory, slot.segments);
  const std::uint32_t source = claim.tasks().front().source;
  RouteFacts facts = job.router().facts();
  facts.task_rows = count_rows(slot.pieces);
  facts.is_cached = slot.is_cached = job.router().is_cached(source, slot.segments);
  if (!slot.is_cached) finish_all_but(job);
  slot.route = job.router().route_for(source, facts);
  if (!is_cufile(slot.route)) return stage(slot, claim, slot.pieces, staging);

  const std::vector<Piece> rest = move_blocks_by_cufile(slot, claim);
  facts.task_rows = count_rows(rest);
  facts.has_whole_blocks = false;
  slot.route = job.router().route_for(source, facts);
  stage(slot, claim, rest, segments_packed(rest, memory, slot.segments));
}

/// Gives what cuFile has left of the task: the edges, or all of it after an error.
std::vector<Piece> Mover::move_blocks_by_cufile(StagingSlot& slot, const Claim& claim) {
  Job& job = claim.job();
  const Task& task = claim.tasks().front();
  try {
    const TraceRange trace{"cufile", task.bytes};
    auto edges = move_by_cufile(job.router().cufile_path(task.source), job.request(), slot.pieces,
                                route_arguments(slot, job), worker_on(job.target()));
    job.count(slot.route, task.bytes - count_bytes(edges), false, slot.start);
    return edges;
  } catch (const Error& error) {
    cuda::quiesce(*slot.stream);
    job.router().give_up_cufile(task.source, error);
    job.count_error(slot.route);
    return slot.pieces;
  }
}

/// The routes `staged` and `packed`. The slot's segments put the pieces back to back at `staging`.
void Mover::stage(StagingSlot& slot, const Claim& claim, std::span<const Piece> pieces,
                  std::byte* staging) {
  Job& job = claim.job();
  slot.bytes = count_bytes(pieces);
  if (job.request().steps_on_copy()) parts_of(pieces, staging, slot.parts);
  if (pieces.empty()) return;
  // In a long read, a worker's next task pushes this slot out of the core's cache before its DMA.
  // A short read has no such task, and a lone task is done sooner without the second copy.
  const bool is_long = settings_->budget.is_long(job.total_bytes());
  if (slot.is_cached && !is_long && job.tasks().size() > 1) {
    host_.read_past_cpu_cache(claim, slot.segments);
  } else if (job.direction() == Direction::read && !slot.is_filled) {
    host_.access(claim, slot.segments, slot.is_cached);
  }

  WorkerStream& worker = worker_on(job.target());
  if (job.request().needs_worker_scratch()) {
    const Piece whole{.memory = worker.scratch(), .length = slot.bytes};
    copy_staged(Direction::read, {&whole, 1}, staging, *slot.stream);
  } else if (slot.route == Route::packed && !is_one_run_of_memory(pieces)) {
    copy_packed(job.direction(), pieces, staging, route_arguments(slot, job), worker);
  } else {
    if (slot.is_cached && is_long) slot.stream = shared_streams_->to(job.target());
    copy_staged(job.direction(), pieces, staging, *slot.stream);
  }
}

void Mover::finish(StagingSlot& slot) noexcept {
  const Claim claim = std::move(slot.claim);
  Job& job = claim.job();
  try {
    cuda::await(*slot.done);
    slot.window.reset();
    if (job.outcome().has_failed()) return;
    if (job.direction() == Direction::write && slot.route != Route::pinned) {
      host_.access(claim, slot.segments, false);
    }
    if (job.request().steps_on_copy()) {
      job.request().task_step()->run(slot.parts);
    } else if (Step* step = job.request().task_step()) {
      step->collect(slot.parts, step_arguments(slot, job), worker_on(job.target()).stream());
    }
    job.count(slot.route, slot.bytes, slot.is_cached, slot.start);
  } catch (...) {
    abort(slot, job);
  }
}

/// This is called in an exception handler. What was queued before the failure must end before the
/// claim is let go.
void Mover::abort(StagingSlot& slot, Job& job) noexcept {
  job.fail(std::current_exception(), slot.route);
  if (slot.stream) cuda::quiesce(*slot.stream);
  slot.window.reset();
}

WorkerStream& Mover::worker_on(Device device) {
  return workers_.try_emplace(device, device, *settings_).first->second;
}

std::byte* Mover::memory_of(const StagingSlot& slot, Device device) {
  if (!memory_) {
    host_scratch_ = {};
    memory_ = {slots_.size() * settings_->budget.task_size,
               {MemoryKind::mapped, device},
               settings_->options.allocator};
  }
  return &memory_.span()[slot.index * settings_->budget.task_size];
}

std::span<std::byte> Mover::arguments_of(const StagingSlot& slot, Device device) {
  const std::size_t size = settings_->budget.arguments_size();
  if (!arguments_) {
    arguments_ = {slots_.size() * size, {MemoryKind::mapped, device}, settings_->options.allocator};
  }
  return arguments_.span().subspan(slot.index * size, size);
}

/// A step that delivers never launches behind a route's kernel, so it gets all the room.
std::span<std::byte> Mover::step_arguments(const StagingSlot& slot, const Job& job) {
  const auto whole = arguments_of(slot, job.target());
  return job.request().is_indirect() ? whole : whole.first(settings_->budget.step_arguments_size());
}

std::span<std::byte> Mover::route_arguments(const StagingSlot& slot, const Job& job) {
  return arguments_of(slot, job.target()).subspan(settings_->budget.step_arguments_size());
}

}  // namespace headrace::transfer
