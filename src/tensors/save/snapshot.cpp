#include "tensors/save/snapshot.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

#include <headrace/error.hpp>

#include "base/thread.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::tensors {
namespace {

struct Copy {
  std::byte* to;
  std::span<const std::byte> from;
};

/// A file's share of a snapshot is laid out like the file, so that direct writes need no bounce.
std::uint64_t share_of(const NewFile& file) {
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < file.tensors.size(); ++i) {
    end = std::max(end, file.layout.offsets[i] + file.tensors[i].memory.size());
  }
  return base::align_up(end, storage::block_size);
}

void copy_on_threads(std::span<const Copy> whole_copies, unsigned threads) {
  constexpr std::size_t step = 8 * base::mib;
  std::vector<Copy> copies;
  std::uint64_t bytes = 0;
  for (const auto& [to, from] : whole_copies) {
    for (std::size_t at = 0; at < from.size(); at += step) {
      copies.push_back({to + at, from.subspan(at, std::min(step, from.size() - at))});
    }
    bytes += from.size();
  }
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t i = next++; i < copies.size(); i = next++) {
      std::memcpy(copies[i].to, copies[i].from.data(), copies[i].from.size());
    }
  };
  std::vector<std::thread> helpers;
  if (const auto count = std::min<std::uint64_t>(threads - 1, bytes / step)) {
    base::grow_threads(helpers, count, "headrace-copy", work);
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

/// Pageable memory is slower to copy to, but will do.
Buffer allocate(SnapshotNeeds needs) try {
  if (needs.pinned_for.is_host()) return {needs.size, Device::host()};
  return {needs.size, needs.pinned_for, {.kind = MemoryKind::pinned}};
} catch (const Error& error) {
  if (error.code() != ErrorCode::out_of_memory) throw;
  return {needs.size, Device::host()};
}

}  // namespace

SnapshotNeeds needs_of(const SavePlan& plan) {
  SnapshotNeeds needs;
  for (const NewFile& file : plan.files()) {
    needs.size += share_of(file);
    for (const TensorWrite& tensor : file.tensors) {
      if (!needs.pinned_for.is_host() || tensor.memory.empty()) continue;
      const Location location = locate(tensor.memory.data());
      if (!cuda::is_host_memory(location.kind)) needs.pinned_for = location.device;
    }
  }
  return needs;
}

void take_snapshot(SavePlan& plan, std::span<std::byte> memory, std::optional<StreamView> stream,
                   unsigned threads) {
  std::map<Device, std::vector<Copy>> copies;
  std::map<Device, StreamView> streams;
  auto tensor = plan.tensors().begin();
  for (const NewFile& file : plan.files()) {
    for (const std::uint64_t offset : file.layout.offsets) {
      const std::span place = memory.subspan(offset, tensor->memory.size());
      const std::span from = std::exchange(tensor++->memory, place);
      if (from.empty()) continue;
      const auto [kind, device] = cuda::allocation_to_use(from.data()).location;
      copies[cuda::is_host_memory(kind) ? Device::host() : device].push_back({place.data(), from});
      streams.emplace(
          device, stream && stream->device() == device ? *stream : cuda::default_stream(device));
    }
    memory = memory.subspan(share_of(file));
  }

  if (stream) stream->synchronize();
  for (const auto& [device, queue] : streams) queue.synchronize();
  try {
    for (const auto& [device, list] : copies) {
      if (device.is_host()) continue;
      for (const auto& [to, from] : list)
        headrace::copy({to, from.size()}, from, streams.at(device));
    }
    copy_on_threads(copies[Device::host()], threads);
    for (const auto& [device, queue] : streams) queue.synchronize();
  } catch (...) {
    for (const auto& [device, queue] : streams) {
      if (!device.is_host()) cuda::quiesce(queue);
    }
    throw;
  }
}

SnapshotPool::Lease::Lease(SnapshotPool& pool, std::uint64_t size, Buffer buffer) noexcept
    : pool_{&pool}, size_{size}, buffer_{std::move(buffer)} {}

SnapshotPool::Lease::Lease(Lease&& other) noexcept
    : pool_{std::exchange(other.pool_, nullptr)},
      size_{other.size_},
      buffer_{std::move(other.buffer_)} {}

SnapshotPool::Lease::~Lease() {
  if (pool_ == nullptr) return;
  const std::scoped_lock lock{pool_->mutex_};
  pool_->leased_ -= size_;
  if (buffer_.size() > 0) pool_->idle_.push_back(std::move(buffer_));
}

std::optional<SnapshotPool::Lease> SnapshotPool::try_lease(SnapshotNeeds needs,
                                                           std::uint64_t limit) {
  std::unique_lock lock{mutex_};
  const std::uint64_t room = limit - std::min(limit, leased_);
  if (needs.size > room) return std::nullopt;
  const auto fit = std::ranges::find_if(idle_, [&](const Buffer& buffer) {
    const bool is_fast = needs.pinned_for.is_host() || !buffer.location().device.is_host();
    return is_fast && buffer.size() >= needs.size && buffer.size() <= room;
  });
  if (fit != idle_.end()) {
    Buffer buffer = std::move(*fit);
    idle_.erase(fit);
    const std::uint64_t size = buffer.size();
    leased_ += size;
    lock.unlock();
    return Lease{*this, size, std::move(buffer)};
  }
  // Some room to spare, since the header of a run's next checkpoint may be a little longer.
  needs.size = std::min(room, needs.size + (needs.size / 64));
  leased_ += needs.size;
  lock.unlock();
  Lease lease{*this, needs.size, {}};
  trim();
  lease.buffer() = allocate(needs);
  return lease;
}

void SnapshotPool::trim() {
  std::unique_lock lock{mutex_};
  const std::vector<Buffer> freed = std::exchange(idle_, {});
  lock.unlock();
}

std::uint64_t SnapshotPool::size() {
  const std::scoped_lock lock{mutex_};
  std::uint64_t bytes = leased_;
  for (const Buffer& buffer : idle_) bytes += buffer.size();
  return bytes;
}

}  // namespace headrace::tensors
