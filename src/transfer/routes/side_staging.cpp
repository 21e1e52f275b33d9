#include "transfer/routes/side_staging.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "base/thread.hpp"
#include "transfer/job/trace.hpp"

namespace headrace::transfer {
namespace {

/// Short, since the mover waits for the last one.
constexpr std::size_t read_size = 512 * base::kib;

std::uint64_t bytes_in(std::span<const Chunk> run) {
  return run.empty() ? 0 : run.back().offset + run.back().bytes - run.front().offset;
}

/// As many of its last chunks as make the same share of it as `side_size` is of a full run.
std::span<const Chunk> share_of(std::span<const Chunk> run, std::size_t side_size) {
  const std::uint64_t share = bytes_in(run) * side_size / Budget::pinned_run_size;
  while (bytes_in(run) > share) run = run.subspan(1);
  return run;
}

}  // namespace

std::byte* SideStaging::Tail::finish() {
  SideStaging& owner = *bay_.get_deleter().owner;
  std::unique_lock lock{owner.mutex_};
  while (bay_->unread.length > 0) owner.read_some(*bay_, lock);
  owner.read_.wait(lock, [&] { return bay_->readers == 0; });
  if (bay_->error) std::rethrow_exception(bay_->error);
  return bay_->memory.span().data();
}

void SideStaging::Tail::Release::operator()(Bay* bay) const noexcept {
  std::unique_lock lock{owner->mutex_};
  bay->unread = {};
  owner->read_.wait(lock, [&] { return bay->readers == 0; });
  bay->error = nullptr;
  bay->is_taken = false;
}

SideStaging::~SideStaging() {
  {
    const std::scoped_lock lock{mutex_};
    is_stopping_ = true;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

SideStaging::Tail SideStaging::start(const storage::OpenFile& file, std::span<const Chunk> run,
                                     Device device) {
  const Budget& budget = settings_->budget;
  const auto chunks = share_of(run, budget.side_size);
  Tail tail = chunks.empty() ? Tail{} : take_bay();
  if (!tail) return tail;
  tail.chunks_ = chunks.size();
  tail.bytes_ = bytes_in(chunks);
  Bay& bay = *tail.bay_;
  if (!bay.memory) {
    bay.memory = {budget.side_size, {MemoryKind::mapped, device}, settings_->options.allocator};
  }
  {
    const std::scoped_lock lock{mutex_};
    base::grow_threads(threads_, budget.threads - 1, "headrace-side", [this] { work(); });
    bay.file = &file;
    bay.unread = {chunks.front().offset, bay.memory.span().data(), tail.bytes_};
  }
  started_.notify_all();
  return tail;
}

SideStaging::Tail SideStaging::take_bay() {
  const std::scoped_lock lock{mutex_};
  Tail tail;
  if (auto* const bay = std::ranges::find(bays_, false, &Bay::is_taken); bay != bays_.end()) {
    bay->is_taken = true;
    tail.bay_ = {bay, {this}};
  }
  return tail;
}

void SideStaging::read_some(Bay& bay, std::unique_lock<std::mutex>& lock) noexcept {
  storage::Segment part = bay.unread;
  part.length = std::min(part.length, read_size);
  bay.unread = bay.unread.after(part.length);
  ++bay.readers;
  lock.unlock();
  std::exception_ptr error;
  try {
    const TraceRange trace{"storage", part.length};
    bay.file->read_fully(part);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  if (error) {
    bay.error = std::move(error);
    bay.unread = {};
  }
  if (--bay.readers == 0) read_.notify_all();
}

void SideStaging::work() {
  std::unique_lock lock{mutex_};
  while (!is_stopping_) {
    auto* const bay =
        std::ranges::find_if(bays_, [](const Bay& each) { return each.unread.length > 0; });
    if (bay == bays_.end()) {
      started_.wait(lock);
    } else {
      read_some(*bay, lock);
    }
  }
}

}  // namespace headrace::transfer
