#pragma once

#include <chrono>
#include <memory>

#include <headrace/device.hpp>
#include <headrace/export.hpp>

namespace headrace {

class Event;

/// A CUDA stream that someone else owns. On the host, where all work is done when its call
/// returns, every operation is a no-op. It is thread-safe.
class HEADRACE_API StreamView {
 public:
  /// Names a `cudaStream_t` or `CUstream` of `device`'s primary context. Null is the legacy
  /// default stream.
  [[nodiscard]] static StreamView from_native_handle(void* handle, Device device) noexcept {
    return {handle, device};
  }

  [[nodiscard]] void* native_handle() const noexcept { return handle_; }
  [[nodiscard]] Device device() const noexcept { return device_; }

  /// Whether all the work queued so far is done.
  [[nodiscard]] bool done() const;

  /// Waits for all the work queued so far.
  void synchronize() const;

  /// Makes later work on this stream wait for `event`. The host does not wait.
  void wait(const Event& event) const;

 private:
  StreamView(void* handle, Device device) noexcept : handle_{handle}, device_{device} {}

  void* handle_;
  Device device_;
};

/// Owns a stream that does not synchronise with the default stream.
class HEADRACE_API Stream {
 public:
  /// Throws `no_device` if the GPU cannot be used.
  explicit Stream(Device device);

  [[nodiscard]] StreamView view() const noexcept {
    return StreamView::from_native_handle(handle_.get(), device());
  }
  operator StreamView() const noexcept { return view(); }  // NOLINT(*-explicit-*)

  [[nodiscard]] void* native_handle() const noexcept { return handle_.get(); }
  [[nodiscard]] Device device() const noexcept { return handle_.get_deleter().device; }
  void synchronize() const { view().synchronize(); }

 private:
  struct Destroy {
    Device device;
    void operator()(void* handle) const noexcept;
  };

  std::unique_ptr<void, Destroy> handle_;
};

enum class EventTiming { off, on };

/// Owns a mark in a stream.
class HEADRACE_API Event {
 public:
  /// Throws `no_device` if the GPU cannot be used.
  explicit Event(Device device, EventTiming timing = EventTiming::off);

  /// Moves the mark behind the work queued so far on `stream`, which is on the event's device.
  void record(StreamView stream);

  [[nodiscard]] bool done() const;
  void synchronize() const;

  /// Waits for this event, and gives the device's time from `start` to it. Both need
  /// `EventTiming::on`.
  [[nodiscard]] double seconds_since(const Event& start) const;

  [[nodiscard]] void* native_handle() const noexcept { return handle_.get(); }
  [[nodiscard]] Device device() const noexcept { return handle_.get_deleter().device; }

 private:
  struct Destroy {
    Device device;
    void operator()(void* handle) const noexcept;
  };

  std::unique_ptr<void, Destroy> handle_;
  std::chrono::steady_clock::time_point host_time_;
};

}  // namespace headrace
