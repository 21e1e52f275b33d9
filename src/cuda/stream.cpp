#include <headrace/stream.hpp>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace {

using cuda::check;
using cuda::check_done;
using cuda::ContextScope;
using cuda::handle;

bool StreamView::done() const {
  return device_.is_host() ||
         check_done(ContextScope { device_ } -> stream_query(handle(*this)), "query a stream");
}

void StreamView::synchronize() const {
  if (device_.is_host()) return;
  check(ContextScope { device_ } -> stream_synchronize(handle(*this)), "wait for a stream");
}

void StreamView::wait(const Event& event) const {
  if (device_.is_host() || event.device().is_host()) {
    event.synchronize();
    return;
  }
  check(
      ContextScope { device_ } -> stream_wait_event(handle(*this), handle(event), 0),
      "make a stream wait");
}

Stream::Stream(Device device) : handle_{nullptr, Destroy{device}} {
  if (device.is_host()) return;
  CUstream stream = nullptr;
  check(
      ContextScope { device } -> stream_create(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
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
  check(ContextScope { device } -> event_create(&event, flags), "create an event");
  handle_.reset(event);
}

void Event::record(StreamView stream) {
  if (device().is_host()) {
    stream.synchronize();
    host_time_ = std::chrono::steady_clock::now();
    return;
  }
  check(
      ContextScope { device() } -> event_record(handle(*this), handle(stream)), "record an event");
}

bool Event::done() const {
  return device().is_host() ||
         check_done(
             ContextScope { device() } -> event_query(handle(*this)), "finish the GPU's work");
}

void Event::synchronize() const {
  if (device().is_host()) return;
  check(ContextScope { device() } -> event_synchronize(handle(*this)), "wait for an event");
}

double Event::seconds_since(const Event& start) const {
  start.synchronize();
  synchronize();
  if (device().is_host()) {
    return std::chrono::duration<double>{host_time_ - start.host_time_}.count();
  }
  float milliseconds = 0;
  check(
      ContextScope { device() } -> event_elapsed(&milliseconds, handle(start), handle(*this)),
      "time two events");
  return static_cast<double>(milliseconds) / 1000;
}

void Event::Destroy::operator()(void* handle) const noexcept {
  cuda::release_on(device,
                   [&](const auto& cuda) { cuda->event_destroy(static_cast<CUevent>(handle)); });
}

}  // namespace headrace
