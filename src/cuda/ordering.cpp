#include "cuda/ordering.hpp"

#include <thread>

#include <headrace/stream.hpp>

#include "base/clock.hpp"
#include "cuda/context.hpp"

namespace headrace::cuda {

bool is_capturing(StreamView stream) {
  CUstreamCaptureStatus status{};
  check(ContextScope(stream.device())->stream_is_capturing(handle(stream), &status),
        "use the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

unsigned long long stream_id(StreamView stream) {
  unsigned long long id = 0;
  check(ContextScope(stream.device())->stream_id(handle(stream), &id), "use the stream");
  return id;
}

void await(const Event& event) {
  // Long enough for a small copy, which a sleep would delay several times over.
  constexpr std::chrono::microseconds spin{30};
  const auto start = base::Clock::now();
  const ContextScope cuda{event.device()};
  while (!check_done(cuda->event_query(handle(event)), "finish the GPU's work")) {
    if (base::Clock::now() - start > spin) std::this_thread::sleep_for(base::polling_pause(start));
  }
}

void quiesce(StreamView stream) noexcept {
  release_on(stream.device(), [&](const auto& cuda) { cuda->stream_synchronize(handle(stream)); });
}

void LastUse::note(StreamView stream) {
  const std::scoped_lock lock{mutex_};
  device_ = stream.device();
  // The default stream is always there, so the usual launch need not pay for an event.
  place_ = Place::default_stream;
  if (handle(stream) != nullptr) mark(stream);
}

bool LastUse::order_before(StreamView stream) {
  const std::scoped_lock lock{mutex_};
  if (place_ == Place::default_stream) {
    if (handle(stream) == nullptr && stream.device() == device_) return true;
    mark(default_stream(device_));
  }
  if (place_ == Place::event && event_->done()) place_ = Place::nowhere;
  if (place_ == Place::nowhere) return false;
  stream.wait(*event_);
  return true;
}

void LastUse::await() noexcept {
  if (place_ == Place::default_stream) quiesce(default_stream(device_));
  if (place_ != Place::event) return;
  release_on(device_, [&](const auto& cuda) { cuda->event_synchronize(handle(*event_)); });
}

void LastUse::mark(StreamView stream) {
  // Pinned and managed memory can pass from one GPU to another, and an event cannot.
  if (!event_ || event_->device() != device_) event_.emplace(device_);
  event_->record(stream);
  place_ = Place::event;
}

}  // namespace headrace::cuda

namespace headrace {

using cuda::check;
using cuda::check_done;
using cuda::ContextScope;
using cuda::handle;

bool StreamView::done() const {
  return device_.is_host() ||
         check_done(ContextScope(device_)->stream_query(handle(*this)), "query a stream");
}

void StreamView::synchronize() const {
  if (device_.is_host()) return;
  check(ContextScope(device_)->stream_synchronize(handle(*this)), "wait for a stream");
}

void StreamView::wait(const Event& event) const {
  if (device_.is_host() || event.device().is_host()) {
    event.synchronize();
    return;
  }
  check(ContextScope(device_)->stream_wait_event(handle(*this), handle(event), 0),
        "make a stream wait");
}

Stream::Stream(Device device) : handle_{nullptr, Destroy{device}} {
  if (device.is_host()) return;
  CUstream stream = nullptr;
  check(ContextScope(device)->stream_create(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  handle_.reset(stream);
}

void Stream::Destroy::operator()(void* handle) const noexcept {
  cuda::release_on(device,
                   [&](const auto& cuda) { cuda->stream_destroy(static_cast<CUstream>(handle)); });
}

Event::Event(Device device, EventTiming timing) : handle_{nullptr, Destroy{device}} {
  if (device.is_host()) return;
  CUevent event = nullptr;
  const unsigned flags = timing == EventTiming::on ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING;
  check(ContextScope(device)->event_create(&event, flags), "create an event");
  handle_.reset(event);
}

void Event::record(StreamView stream) {
  if (device().is_host()) {
    stream.synchronize();
    host_time_ = std::chrono::steady_clock::now();
    return;
  }
  check(ContextScope(device())->event_record(handle(*this), handle(stream)), "record an event");
}

bool Event::done() const {
  return device().is_host() ||
         check_done(ContextScope(device())->event_query(handle(*this)), "finish the GPU's work");
}

void Event::synchronize() const {
  if (device().is_host()) return;
  check(ContextScope(device())->event_synchronize(handle(*this)), "wait for an event");
}

double Event::seconds_since(const Event& start) const {
  start.synchronize();
  synchronize();
  if (device().is_host()) {
    return std::chrono::duration<double>{host_time_ - start.host_time_}.count();
  }
  float milliseconds = 0;
  check(ContextScope(device())->event_elapsed(&milliseconds, handle(start), handle(*this)),
        "time two events");
  return static_cast<double>(milliseconds) / 1000;
}

void Event::Destroy::operator()(void* handle) const noexcept {
  cuda::release_on(device,
                   [&](const auto& cuda) { cuda->event_destroy(static_cast<CUevent>(handle)); });
}

}  // namespace headrace
