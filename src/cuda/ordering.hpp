#pragma once

#include <headrace/stream.hpp>

#include "cuda/driver.hpp"

namespace headrace::cuda {

[[nodiscard]] inline CUstream handle(StreamView stream) noexcept {
  return static_cast<CUstream>(stream.native_handle());
}

[[nodiscard]] inline CUevent handle(const Event& event) noexcept {
  return static_cast<CUevent>(event.native_handle());
}

[[nodiscard]] inline StreamView default_stream(Device device) noexcept {
  return StreamView::from_native_handle(nullptr, device);
}

/// Whether the stream is recording a graph instead of running its work.
[[nodiscard]] bool is_capturing(StreamView stream);

/// A number that no other stream of this process has had, unlike its handle.
[[nodiscard]] unsigned long long stream_id(StreamView stream);

/// Waits for `event`, spinning only briefly. The driver's own waits either spin throughout or take
/// an interrupt for each event.
void await(const Event& event);

/// For failure paths: returns when nothing on the stream can touch memory any more.
void quiesce(StreamView stream) noexcept;

}  // namespace headrace::cuda
