#include <cstring>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>
#include <headrace/memory.hpp>

#include "base/crc.hpp"
#include "cuda/allocation.hpp"
#include "cuda/context.hpp"
#include "cuda/crc_batch.hpp"
#include "cuda/ordering.hpp"

namespace headrace {
namespace {

/// The caller's GPU stream if there is one, else the default stream of `device`.
StreamView stream_for(std::optional<StreamView> stream, Device device) {
  return stream && !stream->device().is_host() ? *stream : cuda::default_stream(device);
}

}  // namespace

Location locate(const void* pointer) { return cuda::allocation_of(pointer).location; }

void copy(std::span<std::byte> destination, std::span<const std::byte> source,
          std::optional<StreamView> stream) {
  if (destination.size() < source.size()) {
    throw Error{{.code = ErrorCode::out_of_range,
                 .operation = fmt::format("copy {} bytes", source.size()),
                 .cause = fmt::format("the destination holds only {}", destination.size())}};
  }
  if (source.empty()) return;
  const Location to = cuda::allocation_to_use(destination.data()).location;
  const Location from = cuda::allocation_to_use(source.data()).location;
  const bool is_download = to.device.is_host() || !cuda::is_host_memory(from.kind);
  const StreamView queue = stream_for(stream, is_download ? from.device : to.device);
  if (queue.device().is_host()) {
    std::memmove(destination.data(), source.data(), source.size());
    return;
  }
  cuda::check(
      cuda::ContextScope { queue.device() }
      -> copy_async(cuda::device_pointer(destination.data()), cuda::device_pointer(source.data()),
                    source.size(), cuda::handle(queue)),
      "copy memory");
  if (!stream || stream->device().is_host()) queue.synchronize();
}

void fill(std::span<std::byte> memory, std::uint8_t value, std::optional<StreamView> stream) {
  if (memory.empty()) return;
  const Location location = cuda::allocation_to_use(memory.data()).location;
  const StreamView queue = stream_for(stream, location.device);
  if (cuda::is_host_memory(location.kind)) {
    queue.synchronize();
    std::memset(memory.data(), value, memory.size());
    return;
  }
  cuda::check(
      cuda::ContextScope { queue.device() }
      -> fill_async(cuda::device_pointer(memory.data()), value, memory.size(), cuda::handle(queue)),
      "fill memory");
  if (!stream || stream->device().is_host()) queue.synchronize();
}

std::uint32_t crc32c(std::span<const std::byte> memory, std::optional<StreamView> stream) {
  constexpr auto polynomial = base::crc::Polynomial::castagnoli;
  const Location location =
      memory.empty() ? Location{} : cuda::allocation_to_use(memory.data()).location;
  StreamView queue = stream_for(stream, location.device);
  if (cuda::is_host_memory(location.kind)) {
    queue.synchronize();
    return base::crc::checksum(polynomial, memory);
  }
  if (queue.device() != location.device) {
    queue.synchronize();
    queue = cuda::default_stream(location.device);
  }
  Buffer arguments{16 * base::kib, location.device, {.kind = MemoryKind::mapped}};
  cuda::CrcBatch{arguments}.launch(polynomial, {&memory, 1}, queue);
  queue.synchronize();
  const std::uint32_t remainder = cuda::CrcBatch{arguments}.collect(polynomial, memory.size());
  return base::crc::finish(polynomial, remainder, memory.size());
}

}  // namespace headrace
