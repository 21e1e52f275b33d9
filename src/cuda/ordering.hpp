#pragma once

#include <mutex>
#include <optional>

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

/// The last queued work that uses some GPU memory, for an owner who does not track streams. It
/// keeps no stream, which could be destroyed. Threads may share one.
class LastUse {
 public:
  /// The work that was just queued on `stream` uses the memory. It must have been ordered behind
  /// the last use.
  void note(StreamView stream);

  /// Makes later work on `stream` wait for the last use. False if that is known to have ended.
  bool order_before(StreamView stream);

  /// For the owner's destructor.
  void await() noexcept;

 private:
  enum class Place { nowhere, default_stream, event };

  void mark(StreamView stream);

  std::mutex mutex_;
  Place place_ = Place::nowhere;
  Device device_;
  std::optional<Event> event_;
};

}  // namespace headrace::cuda
