// The C functions for memory and streams.

#include <utility>

#include <headrace/buffer.hpp>
#include <headrace/memory.hpp>

#include "c/call.hpp"

using namespace headrace;
using namespace headrace::c;

struct headrace_buffer {
  Buffer buffer;
};

namespace {

std::optional<MemoryKind> kind_from(std::int64_t kind) {
  switch (kind) {
    case 0: return std::nullopt;
    case HEADRACE_MEMORY_PAGEABLE: return MemoryKind::pageable;
    case HEADRACE_MEMORY_PINNED: return MemoryKind::pinned;
    case HEADRACE_MEMORY_MAPPED: return MemoryKind::mapped;
    case HEADRACE_MEMORY_DEVICE: return MemoryKind::device;
    case HEADRACE_MEMORY_STREAM_ORDERED: return MemoryKind::stream_ordered;
    case HEADRACE_MEMORY_MANAGED: return MemoryKind::managed;
    default: refuse_value("kind", kind);
  }
}

}  // namespace

headrace_status headrace_buffer_create(size_t size, int device,
                                       const headrace_buffer_options* options,
                                       headrace_buffer** buffer) {
  return guard_result(buffer, "buffer", [&] {
    const auto given = current(options, "options");
    const BufferOptions known{.kind = kind_from(given.kind), .stream = view_of(given.stream)};
    return new headrace_buffer{Buffer{size, device_from(device), known}};
  });
}

headrace_status headrace_buffer_data(const headrace_buffer* buffer, void** data) {
  return guard_result(data, "data", [&] {
    return const_cast<std::byte*>(required(buffer, "buffer").buffer.data());
  });
}

headrace_status headrace_buffer_destroy(headrace_buffer* buffer) {
  return guard([&] { delete &required(buffer, "buffer"); });
}

headrace_status headrace_device_of(const void* memory, int* device) {
  return guard_result(device, "device",
                      [&] { return number_of(locate(bytes(memory, 1, "memory").data()).device); });
}

headrace_status headrace_copy(void* destination, const void* source, size_t size,
                              const headrace_stream* stream) {
  return guard([&] {
    copy(bytes(destination, size, "destination"), bytes(source, size, "source"), view_of(stream));
  });
}

headrace_status headrace_fill(void* memory, size_t size, uint8_t value,
                              const headrace_stream* stream) {
  return guard([&] { fill(bytes(memory, size, "memory"), value, view_of(stream)); });
}

headrace_status headrace_crc32c(const void* memory, size_t size, const headrace_stream* stream,
                                uint32_t* crc32c) {
  return guard_result(crc32c, "crc32c", [&] {
    return headrace::crc32c(bytes(memory, size, "memory"), view_of(stream));
  });
}

headrace_status headrace_gpu_count(int* count) { return guard_result(count, "count", gpu_count); }

headrace_status headrace_stream_create(int device, headrace_stream** stream) {
  return guard_result(stream, "stream", [&] {
    Stream owner{device_from(device)};
    return new headrace_stream{owner.view(), std::move(owner)};
  });
}

headrace_status headrace_stream_from_native_handle(void* handle, int device,
                                                   headrace_stream** stream) {
  return guard_result(stream, "stream", [&] {
    return new headrace_stream{StreamView::from_native_handle(handle, device_from(device))};
  });
}

headrace_status headrace_stream_native_handle(const headrace_stream* stream, void** handle) {
  return guard_result(handle, "handle",
                      [&] { return required(stream, "stream").view.native_handle(); });
}

headrace_status headrace_stream_synchronize(const headrace_stream* stream) {
  return guard([&] { required(stream, "stream").view.synchronize(); });
}

headrace_status headrace_stream_destroy(headrace_stream* stream) {
  return guard([&] { delete &required(stream, "stream"); });
}
