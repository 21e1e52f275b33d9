#include "transfer/run/host_mover.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/size.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::transfer {
namespace {

/// Copies with non-temporal stores, which write straight to RAM.
void copy_non_temporal(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::size_t done = 0;
#ifdef __x86_64__
  constexpr std::size_t width = sizeof(__m128i);
  done = std::min(size, -base::address_of(to) % width);
  std::memcpy(to, from, done);
#pragma GCC unroll 4
  for (; done + width <= size; done += width) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace

void HostMover::move(const Claim& claim, std::byte* scratch) noexcept {
  Job& job = claim.job();
  const auto start = base::Clock::now();
  try {
    if (job.request().steps_on_copy()) {
      for (const Task& task : claim.tasks()) write_copy(claim, task, scratch);
      return;
    }
    if (scratch != nullptr && claim.tasks().size() > 1) return deliver_streamed(claim, scratch);
    pieces_of(job.request().extents(), claim.tasks(), pieces_);
    if (scratch == nullptr) {
      segments_in_place(pieces_, segments_);
    } else {
      scratch = segments_packed(pieces_, scratch, segments_);
    }
    move_segments(claim, start);
    if (Step* step = job.request().task_step()) {
      parts_of(pieces_, scratch, parts_);
      step->run(parts_);
    }
  } catch (...) {
    job.fail(std::current_exception(), Route::host);
  }
}

// The copy lies as far into a block as it will in the file, so a direct write needs no second one.
void HostMover::write_copy(const Claim& claim, const Task& task, std::byte* scratch) {
  const Request& request = claim.job().request();
  const auto start = base::Clock::now();
  pieces_of(request.extents(), {&task, 1}, pieces_);
  std::byte* copy = segments_packed(pieces_, scratch, segments_);
  parts_of(pieces_, copy, parts_);
  for (const Part& part : parts_) {
    std::memcpy(copy, part.place, part.bytes.size());
    copy += part.bytes.size();
  }
  request.task_step()->run(parts_);
  move_segments(claim, start);
}

/// Reads a run of tasks with one request, and gives each to the step once it has filled the
/// scratch.
void HostMover::deliver_streamed(const Claim& claim, std::byte* scratch) {
  Job& job = claim.job();
  std::span rest = claim.tasks();
  std::size_t filled = 0;
  auto since = base::Clock::now();
  stream(claim, [&](std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const Task& task = rest.front();
      const auto part = bytes.first(std::min<std::size_t>(bytes.size(), task.bytes - filled));
      std::ranges::copy(part, scratch + filled);
      bytes = bytes.subspan(part.size());
      filled += part.size();
      if (filled < task.bytes) return;
      job.count(Route::host, task.bytes, false, std::exchange(since, base::Clock::now()));
      pieces_of(job.request().extents(), rest.first(1), pieces_);
      parts_of(pieces_, scratch, parts_);
      job.request().task_step()->run(parts_);
      rest = rest.subspan(1);
      filled = 0;
    }
  });
}

void HostMover::move_staged(const Claim& claim, std::byte* slot) noexcept {
  Job& job = claim.job();
  const auto start = base::Clock::now();
  Route route = Route::staged;
  try {
    pieces_of(job.request().extents(), claim.tasks(), pieces_);
    segments_packed(pieces_, slot, segments_);
    const std::uint32_t source = claim.tasks().front().source;
    RouteFacts facts = job.router().facts();
    facts.task_rows = count_rows(pieces_);
    facts.is_cached = job.router().is_cached(source, segments_);
    facts.is_queued = true;
    route = job.router().route_for(source, facts);
    access(claim, segments_, facts.is_cached);
    job.count(route, count_bytes(pieces_), facts.is_cached, start);
  } catch (...) {
    job.fail(std::current_exception(), route);
  }
}

void HostMover::move_segments(const Claim& claim, base::Clock::time_point start) {
  Job& job = claim.job();
  const std::uint32_t source = claim.tasks().front().source;
  const bool is_cached = job.router().is_cached(source, segments_);
  access(claim, segments_, is_cached);
  job.count(Route::host, count_bytes(pieces_), is_cached, start);
}

void HostMover::read_past_cpu_cache(const Claim& claim,
                                    std::span<const storage::Segment> segments) {
  window_.resize(window_size_);
  std::byte* to = segments.front().memory;
  std::size_t used = 0;
  const auto flush = [&] {
    access(claim, segments_, true);
    copy_non_temporal(to, window_.data(), used);
    to += std::exchange(used, 0);
    segments_.clear();
  };
  segments_.clear();
  for (storage::Segment rest : segments) {
    while (rest.length > 0) {
      const std::size_t length = std::min(rest.length, window_.size() - used);
      segments_.push_back({rest.offset, &window_[used], length});
      rest = rest.after(length);
      used += length;
      if (used == window_.size()) flush();
    }
  }
  if (used > 0) flush();
}

void HostMover::stream(const Claim& claim, const storage::Sink& sink) {
  Job& job = claim.job();
  const FileRun run = file_runs(claim.tasks()).front();
  const TraceRange trace{"storage", run.range.length};
  io_.cancel_when([&job] { return job.outcome().has_failed(); });
  job.request().sources()[run.source].stream(run.range, sink, io_);
  for (std::string& note : io_.take_notes()) job.outcome().note(std::move(note));
}

void HostMover::access(const Claim& claim, std::span<const storage::Segment> segments,
                       bool is_cached) {
  using storage::ReadMode;
  Job& job = claim.job();
  const std::uint32_t number = claim.tasks().front().source;
  storage::Source& source = job.request().sources()[number];
  const TraceRange trace{"storage", storage::total_length(segments)};
  if (job.direction() == Direction::write) {
    const storage::WriteMode mode{.is_direct = job.router().is_direct(),
                                  .fresh_from = job.request().sources().size_of(number)};
    source.write(segments, mode, io_);
  } else if (source.traits().needs_server) {
    io_.cancel_when([&job] { return job.outcome().has_failed(); });
    source.read(segments, ReadMode::direct, io_);
  } else {
    source.read(segments, is_cached ? ReadMode::cached : job.router().cold_read_mode(), io_);
  }
  for (std::string& note : io_.take_notes()) job.outcome().note(std::move(note));
}

}  // namespace headrace::transfer
