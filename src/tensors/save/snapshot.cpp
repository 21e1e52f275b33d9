#include "tensors/save/snapshot.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "base/thread.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "cuda/recycler.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::tensors {
namespace {

struct Copy {
  std::byte* to;
  std::span<const std::byte> from;
};

/// The bytes that a file takes in a snapshot. They are laid out like the file, so that `O_DIRECT`
/// writes need no bounce buffer.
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

/// Snapshots' memory is recycled, since pinning it takes far longer than filling it.
struct SnapshotMemory {
  std::shared_ptr<cuda::Recycler> recycler = std::make_shared<cuda::Recycler>();
  std::mutex mutex;  ///< Held from the check of the limit to the allocation.

  static SnapshotMemory& instance() {
    static auto* const memory = new base::PerProcess<SnapshotMemory>;
    return memory->get();
  }

  /// Returns nothing while the snapshots in use leave too little of `limit`.
  std::optional<Buffer> try_allocate(std::uint64_t size, Location location, std::uint64_t limit) {
    const std::scoped_lock lock{mutex};
    if (!recycler->make_room(size, location, limit)) return std::nullopt;
    return Buffer{size, location.device, {.kind = location.kind, .allocator = recycler}};
  }
};

Buffer allocate_snapshot(std::uint64_t size, Location location, std::uint64_t limit,
                         const SaveOptions& options) {
  // Rounding up lets a run's next checkpoint reuse the memory, though its header may be longer.
  size = std::min(limit, base::align_up(size, std::bit_floor((size / 64) + 1)));
  while (true) {
    try {
      if (auto memory = SnapshotMemory::instance().try_allocate(size, location, limit))
        return std::move(*memory);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory || location.device.is_host()) throw;
      location = {};  // Pageable memory is slower to copy to, but will do.
      continue;
    }
    if (options.on_progress) options.on_progress({});
    std::this_thread::sleep_for(progress_period);
  }
}

/// Pinned memory if any tensor is on a GPU, and otherwise pageable memory.
Location best_location(SavePlan& plan) {
  for (const TensorWrite& tensor : plan.tensors()) {
    if (tensor.memory.empty()) continue;
    const auto [kind, device] = locate(tensor.memory.data());
    if (!cuda::is_host_memory(kind)) return {MemoryKind::pinned, device};
  }
  return {};
}

void copy_tensors(SavePlan& plan, std::span<std::byte> memory, std::optional<StreamView> stream,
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

}  // namespace

std::uint64_t snapshot_size(const SavePlan& plan) {
  std::uint64_t size = 0;
  for (const NewFile& file : plan.files()) size += share_of(file);
  return size;
}

Buffer take_snapshot(SavePlan& plan, std::uint64_t limit, const SaveOptions& options,
                     unsigned threads) {
  Buffer memory = allocate_snapshot(snapshot_size(plan), best_location(plan), limit, options);
  copy_tensors(plan, memory, options.stream, threads);
  return memory;
}

std::uint64_t snapshot_memory() { return SnapshotMemory::instance().recycler->size(); }

}  // namespace headrace::tensors

void headrace::free_snapshot_memory() { tensors::SnapshotMemory::instance().recycler->trim(); }
