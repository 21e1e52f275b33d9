// The buffers of all channels, and -x 1 to 4: pread and pwrite on host memory, with a copy where
// there is a GPU.

#include "gdsio/channel.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <span>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "cuda/allocation.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "test_data.hpp"

namespace headrace::cli::gdsio {
namespace {

/// The driver's functions that only gdsio calls. The other commands work without them.
struct MemoryCalls {
  base::SharedLibrary library{"libcuda.so.1"};

  template <auto Function>
  using As = decltype(Function);

  // clang-format off
  As<cuMemGetAllocationGranularity> pages_unit = library.required("cuMemGetAllocationGranularity");
  As<cuMemCreate> pages_create = library.required("cuMemCreate");
  As<cuMemRelease> pages_release = library.required("cuMemRelease");
  As<cuMemAddressReserve> address_reserve = library.required("cuMemAddressReserve");
  As<cuMemAddressFree> address_free = library.required("cuMemAddressFree");
  As<cuMemMap> address_map = library.required("cuMemMap");
  As<cuMemUnmap> address_unmap = library.required("cuMemUnmap");
  As<cuMemSetAccess> address_set_access = library.required("cuMemSetAccess");
  // clang-format on
};

const MemoryCalls& memory_calls(const char* operation) {
  static const MemoryCalls calls;
  if (calls.library.problem().empty()) return calls;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = operation,
               .cause = calls.library.problem(),
               .hint = "Use ordinary GPU memory, with -m 0"}};
}

/// GPU memory from the virtual memory calls, fit for GPUDirect where the GPU is.
std::shared_ptr<std::byte> allocate_virtual(std::size_t size, Device device) {
  constexpr const char* operation = "allocate virtual GPU memory";

  const cuda::ContextScope cuda{device};
  const MemoryCalls* const calls = &memory_calls(operation);
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = device.index();
  kind.allocFlags.gpuDirectRDMACapable = static_cast<unsigned char>(
      cuda::attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
  std::size_t unit = 0;
  cuda::check(calls->pages_unit(&unit, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM), operation);
  size = base::align_up(size, unit);

  CUdeviceptr address = 0;
  cuda::check(calls->address_reserve(&address, size, 0, 0, 0), operation);
  std::shared_ptr<std::byte> memory{cuda::as_pointer(address), [=](std::byte*) {
                                      cuda::release_on(device, [&](const auto&) {
                                        calls->address_unmap(address, size);
                                        calls->address_free(address, size);
                                      });
                                    }};
  CUmemGenericAllocationHandle pages = 0;
  cuda::check(calls->pages_create(&pages, size, &kind, 0), operation);
  const CUresult mapped = calls->address_map(address, size, 0, pages, 0);
  calls->pages_release(pages);  // The mapping keeps them.
  cuda::check(mapped, operation);
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  cuda::check(calls->address_set_access(address, size, &access, 1), operation);
  return memory;
}

// The bytes that gdsio's -V writes, so that either program can verify the other's files: records of
// 16 bytes, each "GDSCHK0\0" and then the file offset of its second half.

static_assert(std::endian::native == std::endian::little);

void fill_pattern(std::span<std::byte> memory, std::uint64_t file_offset) noexcept {
  constexpr auto magic = std::bit_cast<std::uint64_t>(std::to_array("GDSCHK0"));
  constexpr std::size_t record_size = 16;
  const auto put = [&](std::size_t skipped, std::size_t length) {
    const std::array<std::uint64_t, 2> record{magic, file_offset - skipped + sizeof magic};
    std::memcpy(memory.data(), std::as_bytes(std::span{record}).data() + skipped, length);
    memory = memory.subspan(length);
    file_offset += length;
  };
  const std::size_t phase = file_offset % record_size;
  if (!memory.empty()) put(phase, std::min(memory.size(), record_size - phase));
  while (memory.size() >= record_size) put(0, record_size);
  if (!memory.empty()) put(0, memory.size());
}

/// The file offset of the first byte that differs from the pattern.
std::optional<std::uint64_t> find_mismatch(std::span<const std::byte> memory,
                                           std::uint64_t file_offset) noexcept {
  std::array<std::byte, 4096> buffer{};
  for (std::size_t at = 0; at < memory.size(); at += buffer.size()) {
    const auto expected = std::span{buffer}.first(std::min(buffer.size(), memory.size() - at));
    fill_pattern(expected, file_offset + at);
    if (std::memcmp(expected.data(), &memory[at], expected.size()) == 0) continue;
    const auto wrong = std::ranges::mismatch(expected, memory.subspan(at)).in1;
    return file_offset + at + static_cast<std::uint64_t>(wrong - expected.begin());
  }
  return std::nullopt;
}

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

std::shared_ptr<std::byte> allocate_slot(const RunSettings& settings, Device device) {
  const std::size_t size = settings.request_sizes.most;
  if (settings.type == TransferType::host_only || settings.memory == Memory::anonymous) {
    return shared(direct_io_buffer(size));
  }
  if (settings.type == TransferType::managed)
    return shared({size, device, {.kind = MemoryKind::managed}});
  switch (settings.memory) {
    case Memory::virtual_device: return allocate_virtual(size, device);
    case Memory::pinned: return shared(direct_io_buffer(size, device));
    case Memory::heap: return from_heap(size);
    // GDS pins GPU memory in pages of 64 KiB, which small allocations would share.
    default: return shared({base::align_up(size, 64 * base::kib), device});
  }
}

class HostOnly : public BufferChannel {
 public:
  using BufferChannel::BufferChannel;

  void move(std::span<const Io> batch) override { move_on_host(batch.front(), slot(0).data()); }

 protected:
  void move_on_host(const Io& io, std::byte* memory) const {
    move_plainly(file_of(io), io.direction, io.range, memory, settings().uses_o_direct());
  }
};

class ThroughHost final : public HostOnly {
 public:
  using HostOnly::HostOnly;

  void move(std::span<const Io> batch) override {
    const Io& io = batch.front();
    const auto on_host = pinned_.span().first(io.range.length);
    if (io.direction == Direction::write) copy_now(on_host, memory_of(io));
    move_on_host(io, on_host.data());
    if (io.direction == Direction::read) copy_now(memory_of(io), on_host);
  }

 private:
  void copy_now(std::span<std::byte> to, std::span<const std::byte> from) const {
    copy(to, from, stream_);
    stream_.synchronize();
  }

  Buffer pinned_ = direct_io_buffer(slot(0).size(), setup().device);
  Stream stream_{setup().device};
};

/// O_DIRECT cannot reach managed memory, so the CPU copies between that and a buffer.
class Managed final : public HostOnly {
 public:
  using HostOnly::HostOnly;

  void move(std::span<const Io> batch) override {
    const Io& io = batch.front();
    const auto managed = memory_of(io);
    cuda::prefetch(managed, Device::host(), stream_);
    if (io.direction == Direction::read) move_on_host(io, bounce_.data());
    stream_.synchronize();
    if (io.direction == Direction::read) {
      std::memcpy(managed.data(), bounce_.data(), managed.size());
    } else {
      std::memcpy(bounce_.data(), managed.data(), managed.size());
    }
    // After a write too, so that the next one starts on the GPU.
    cuda::prefetch(managed, setup().device, stream_);
    if (io.direction == Direction::write) move_on_host(io, bounce_.data());
    stream_.synchronize();
  }

 private:
  Buffer bounce_ = direct_io_buffer(slot(0).size());
  Stream stream_{setup().device};
};

}  // namespace

void enable_peer_access() {
  constexpr const char* operation = "enable peer access";
  const int gpus = gpu_count();
  for (int to = 0; gpus > 1 && to < gpus; ++to) {
    CUcontext peer = nullptr;
    {
      const cuda::ContextScope scope{Device::cuda(to)};
      cuda::check(scope->context_current(&peer), operation);
    }
    for (int from = 0; from < gpus; ++from) {
      if (from == to) continue;
      const cuda::ContextScope scope{Device::cuda(from)};
      const CUresult result = scope->context_enable_peer(peer, 0);
      if (result != CUDA_ERROR_PEER_ACCESS_UNSUPPORTED &&
          result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        cuda::check(result, operation);
      }
    }
  }
}

BufferChannel::BufferChannel(ChannelSetup setup) : setup_{std::move(setup)}, seeds_{setup_.seed} {
  const bool is_special = settings().verifies || settings().fills_randomly || settings().refills;
  if (is_special) on_host_.resize(settings().request_sizes.most);
  for (std::size_t i = 0; i < setup_.files.size(); ++i) {
    slots_.push_back(allocate_slot(settings(), setup_.device));
    if (is_special && !settings().verifies) {
      fill_slot(slot(i), 0);
    } else {
      fill(slot(i), 'A');
    }
  }
}

void BufferChannel::fill_slot(std::span<std::byte> memory, std::uint64_t file_offset) {
  const bool is_on_host = settings().type == TransferType::host_only;
  const auto bytes = is_on_host ? memory : std::span{on_host_}.first(memory.size());
  settings().verifies ? fill_pattern(bytes, file_offset) : fill_random(bytes, seeds_.next());
  if (!is_on_host) copy(memory, bytes);
}

void BufferChannel::prepare(std::span<const Io> batch) {
  if (!settings().verifies && !settings().refills) return;
  for (const Io& io : batch) {
    if (io.direction == Direction::write) fill_slot(memory_of(io), io.range.offset);
  }
}

void BufferChannel::inspect(std::span<const Io> batch) {
  for (const Io& io : batch) {
    if (!settings().verifies || io.direction == Direction::write) continue;
    std::span<std::byte> bytes = memory_of(io);
    if (settings().type != TransferType::host_only) {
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
                 .hint = "Only a file that was written with -V can be verified"}};
  }
}

std::unique_ptr<Channel> open_posix_channel(ChannelSetup setup) {
  switch (setup.settings->type) {
    case TransferType::host_only: return std::make_unique<HostOnly>(std::move(setup));
    case TransferType::managed: return std::make_unique<Managed>(std::move(setup));
    default: return std::make_unique<ThroughHost>(std::move(setup));
  }
}

}  // namespace headrace::cli::gdsio
