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
#include "tensors/formats/hrz/container.hpp"
#include "tensors/save/encoder.hpp"

namespace headrace::tensors {
namespace {

struct Copy {
  std::byte* to;
  std::span<const std::byte> from;
  codec::NumberLayout numbers{};
  std::vector<codec::BlockCode>* codes = nullptr;  ///< Where they go, if the tensor is encoded.
};

/// Where a file's tensors lie in its share of a snapshot. A plain file's lie as they will on the
/// disk, so that `O_DIRECT` writes need no bounce buffer. A compressed file's have room for
/// padding.
std::vector<std::uint64_t> places_in_share(const NewFile& file, Format format) {
  if (format != Format::hrz) return file.layout.offsets;
  std::vector<std::uint64_t> offsets;
  std::uint64_t end = 0;
  for (const TensorInfo& tensor : file.infos) {
    offsets.push_back(
        std::exchange(end, base::align_up(end + tensor.bytes, codec::block_alignment)));
  }
  return offsets;
}

/// The bytes that a file takes in a snapshot.
std::uint64_t share_of(const NewFile& file, Format format) {
  const std::vector<std::uint64_t> offsets = places_in_share(file, format);
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    end = std::max(end, offsets[i] + file.infos[i].bytes);
  }
  return base::align_up(end, storage::block_size);
}

/// The blocks that one GPU encodes into a snapshot.
struct BlockCopies {
  std::vector<PlainBlock> blocks;
  std::vector<std::byte*> places;
  std::vector<codec::BlockCode*> codes;

  void add(const Copy& tensor) {
    tensor.codes->resize(hrz::count_blocks(tensor.from.size()));
    std::size_t at = 0;
    for (codec::BlockCode& code : *tensor.codes) {
      const std::size_t size = std::min<std::size_t>(codec::block_size, tensor.from.size() - at);
      blocks.push_back({tensor.from.subspan(at, size), tensor.numbers});
      places.push_back(tensor.to + at);
      codes.push_back(&code);
      at += size;
    }
  }
};

/// Encodes the tensors of all GPUs side by side.
void encode_copies(const std::map<Device, std::vector<Copy>>& copies, const Engine& engine) {
  std::map<Device, BlockCopies> gpus;
  std::map<Device, std::uint64_t> counts;
  std::uint64_t most = 0;
  for (const auto& [device, tensors] : copies) {
    if (device.is_host()) continue;
    for (const Copy& tensor : tensors) gpus[device].add(tensor);
    most = std::max(most, counts[device] = gpus[device].blocks.size());
  }
  const Encoders encoders{counts, engine};
  const std::size_t size = encoders.batch_size();
  const auto part = [&](const auto& list, std::size_t batch) {
    const std::span rest = std::span{list}.subspan(std::min(list.size(), batch * size));
    return rest.first(std::min(size, rest.size()));
  };
  constexpr std::size_t ahead = Encoders::per_device;
  for (std::size_t batch = 0; batch < base::divide_up(most, size) + ahead; ++batch) {
    for (const auto& [gpu, list] : gpus) {
      Encoder& encoder = encoders.of(gpu, batch);
      if (batch >= ahead && !part(list.codes, batch - ahead).empty()) {
        auto place = part(list.codes, batch - ahead).begin();
        for (const codec::BlockCode& code : encoder.codes([] {})) **place++ = code;
        encoder.deliver(part(list.places, batch - ahead));
      }
      if (!part(list.blocks, batch).empty()) encoder.start(part(list.blocks, batch));
    }
  }
  for (const auto& [gpu, list] : gpus) {
    for (std::size_t i = 0; i < ahead; ++i) encoders.of(gpu, i).wait_for_delivery();
  }
}

void copy_on_threads(std::span<const Copy> whole_copies, unsigned threads) {
  constexpr std::size_t step = 8 * base::mib;
  std::vector<Copy> copies;
  std::uint64_t bytes = 0;
  for (const auto& [to, from, numbers, codes] : whole_copies) {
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

void copy_tensors(SavePlan& plan, Buffer& snapshot, std::optional<StreamView> stream,
                  const Engine& engine) {
  const Format format = plan.target().format;
  // A GPU cannot deliver to pageable memory, so the host then encodes its tensors later.
  const bool encodes = format == Format::hrz && !snapshot.location().device.is_host();
  std::span memory = snapshot.span();
  std::map<Device, std::vector<Copy>> copies;
  std::map<Device, StreamView> streams;
  auto tensor = plan.tensors().begin();
  for (NewFile& file : plan.files()) {
    const std::vector<std::uint64_t> offsets = places_in_share(file, format);
    if (encodes) file.codes.resize(offsets.size());
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      const std::span place = memory.subspan(offsets[i], tensor->memory.size());
      const std::span from = std::exchange(tensor++->memory, place);
      if (from.empty()) continue;
      const auto [kind, device] = cuda::allocation_to_use(from.data()).location;
      copies[cuda::is_host_memory(kind) ? Device::host() : device].push_back(
          {place.data(), from, hrz::number_layout_of(file.infos[i].dtype),
           encodes ? &file.codes[i] : nullptr});
      streams.emplace(
          device, stream && stream->device() == device ? *stream : cuda::default_stream(device));
    }
    memory = memory.subspan(share_of(file, format));
  }

  if (stream) stream->synchronize();
  for (const auto& [device, queue] : streams) queue.synchronize();
  try {
    for (const auto& [device, list] : copies) {
      if (device.is_host() || encodes) continue;
      for (const Copy& each : list)
        headrace::copy({each.to, each.from.size()}, each.from, streams.at(device));
    }
    if (encodes) encode_copies(copies, engine);
    copy_on_threads(copies[Device::host()], engine.options().threads);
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
  for (const NewFile& file : plan.files()) size += share_of(file, plan.target().format);
  return size;
}

Buffer take_snapshot(SavePlan& plan, std::uint64_t limit, const SaveOptions& options,
                     const Engine& engine) {
  Buffer memory = allocate_snapshot(snapshot_size(plan), best_location(plan), limit, options);
  copy_tensors(plan, memory, options.stream, engine);
  return memory;
}

Snapshot snapshot_of(std::span<const TensorWrite> tensors, const SaveOptions& options,
                     const Engine& engine) {
  SavePlan plan{SaveTarget{}, describe_writes(tensors, ""), options};
  std::ranges::copy(tensors, plan.tensors().begin());
  const std::uint64_t limit = snapshot_memory() + (2 * snapshot_size(plan));
  return {take_snapshot(plan, limit, options, engine), plan.files().front().layout.offsets};
}

std::uint64_t snapshot_memory() { return SnapshotMemory::instance().recycler->size(); }

}  // namespace headrace::tensors

void headrace::free_snapshot_memory() {
  tensors::SnapshotMemory::instance().recycler->trim();
  tensors::free_encoder_memory();
}
