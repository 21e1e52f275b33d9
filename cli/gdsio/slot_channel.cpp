#include "gdsio/slot_channel.hpp"

#include <cstdlib>
#include <cstring>

#include "base/system_error.hpp"
#include "bench/random_data.hpp"
#include "gdsio/gpu_calls.hpp"
#include "gdsio/payload.hpp"

namespace headrace::bench::gdsio {
namespace {

std::shared_ptr<std::byte> shared(Buffer buffer) {
  const auto owner = std::make_shared<Buffer>(std::move(buffer));
  return {owner, owner->data()};
}

std::shared_ptr<std::byte> from_heap(std::size_t size) {
  void* const memory =
      std::aligned_alloc(storage::block_size, base::align_up(size, storage::block_size));
  if (memory == nullptr) throw base::system_error(ENOMEM, "allocate a buffer");
  return {static_cast<std::byte*>(memory), [](std::byte* pointer) { std::free(pointer); }};
}

std::shared_ptr<std::byte> allocate_slot(const Settings& settings, Device device) {
  const std::size_t size = settings.request_sizes.most;
  if (settings.way == Way::host_only || settings.memory == Memory::anonymous) {
    return shared(direct_io_buffer(size, Device::host()));
  }
  if (settings.way == Way::managed) return shared({size, device, {.kind = MemoryKind::managed}});
  switch (settings.memory) {
    case Memory::virtual_device: return allocate_virtual(size, device);
    case Memory::pinned: return shared(direct_io_buffer(size, device));
    case Memory::heap: return from_heap(size);
    // GDS pins GPU memory in pages of 64 KiB, which small allocations would share.
    default: return shared({base::align_up(size, 64 * base::kib), device});
  }
}

}  // namespace

Buffer direct_io_buffer(std::size_t size, Device device) {
  // A huge page is one piece to the kernel and the disk, where small ones are hundreds. Below
  // 128 KiB, a buffer would come from the heap, unaligned.
  constexpr std::size_t least = 128 * base::kib;
  size = size < least ? least : base::align_up(size, base::huge_page_size);
  Buffer buffer{
      size, device, {.kind = device.is_host() ? MemoryKind::pageable : MemoryKind::pinned}};
  std::memset(buffer.data(), 0, size);
  return buffer;
}

SlotChannel::SlotChannel(Assignment assignment)
    : assignment_{std::move(assignment)}, seeds_{assignment_.seed} {
  const bool is_special = settings().verifies || settings().fills_randomly || settings().refills;
  if (is_special) on_host_.resize(settings().request_sizes.most);
  for (std::size_t i = 0; i < assignment_.files.size(); ++i) {
    slots_.push_back(allocate_slot(settings(), assignment_.device));
    if (is_special && !settings().verifies) {
      fill_slot(slot(i), 0);
    } else {
      fill(slot(i), 'A');
    }
  }
}

void SlotChannel::fill_slot(std::span<std::byte> memory, std::uint64_t file_offset) {
  const bool is_on_host = settings().way == Way::host_only;
  const auto bytes = is_on_host ? memory : std::span{on_host_}.first(memory.size());
  settings().verifies ? fill_pattern(bytes, file_offset) : fill_random(bytes, seeds_.next());
  if (!is_on_host) copy(memory, bytes);
}

void SlotChannel::prepare(std::span<const Io> batch) {
  if (!settings().verifies && !settings().refills) return;
  for (const Io& io : batch) {
    if (io.direction == Direction::write) fill_slot(memory_of(io), io.range.offset);
  }
}

void SlotChannel::inspect(std::span<const Io> batch) {
  for (const Io& io : batch) {
    if (!settings().verifies || io.direction == Direction::write) continue;
    std::span<std::byte> bytes = memory_of(io);
    if (settings().way != Way::host_only) {
      copy(on_host_, bytes);
      bytes = std::span{on_host_}.first(bytes.size());
    }
    const auto wrong = find_mismatch(bytes, io.range.offset);
    if (!wrong) continue;
    throw Error{{.code = ErrorCode::bad_checksum,
                 .operation = "verify",
                 .path = file_of(io).path(),
                 .offset = wrong,
                 .cause = "this byte is not the one that -V writes",
                 .hint = "Unless the file was written with -V, that is to be expected"}};
  }
}

}  // namespace headrace::bench::gdsio
