// Streams, events, and the work that a stream queues by itself.

#include "base/size.hpp"
#include "bindings.hpp"
#include "cuda/allocation.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace::python {
namespace {

/// Keeps the owners of some memory alive until a stream has done its work so far.
class Hold {
 public:
  Hold(StreamName stream, nb::object owners) : owners_{std::move(owners)} {
    without_gil([&] { end_.emplace(device_of(stream.second)).record(*stream_of(stream)); });
  }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  ~Hold() {
    without_gil([&] {
      cuda::release_on(end_->device(),
                       [&](const auto& api) { api->event_synchronize(cuda::handle(*end_)); });
      end_.reset();
    });
  }

  [[nodiscard]] bool done() const { return end_->done(); }

 private:
  nb::object owners_;
  std::optional<Event> end_;
};

/// Even destroying an event waits while the driver frees memory, and so for every stream.
struct TimedEvent {
  explicit TimedEvent(int gpu) : event{Device::cuda(gpu), EventTiming::on} {}
  TimedEvent(const TimedEvent&) = delete;
  TimedEvent& operator=(const TimedEvent&) = delete;
  ~TimedEvent() {
    without_gil([&] { const Event last = std::move(event); });
  }

  Event event;
};

void bind_event(nb::module_& module) {
  using Self = const TimedEvent&;
  const auto record = [](TimedEvent& self, StreamName stream) {
    self.event.record(*stream_of(stream));
  };
  const auto order_before = [](Self self, StreamName stream) {
    stream_of(stream)->wait(self.event);
  };
  const auto done = [](Self self) { return self.event.done(); };
  const auto synchronize = [](Self self) { self.event.synchronize(); };
  const auto since = [](Self self, Self start) { return self.event.seconds_since(start.event); };
  nb::class_<TimedEvent>(module, "Event")
      .def(nb::init<int>(), releases_gil)
      .def("record", record, releases_gil)
      .def("order_before", order_before, releases_gil)
      .def("done", done, releases_gil)
      .def("synchronize", synchronize, releases_gil)
      .def("seconds_since", since, releases_gil);
}

void bind_stream(nb::module_& module) {
  using Self = const Stream&;
  const auto make = [](Stream* place, int gpu) { new (place) Stream{Device::cuda(gpu)}; };
  const auto handle = [](Self self) { return base::address_of(self.native_handle()); };
  const auto done = [](Self self) { return self.view().done(); };
  const auto copy = [](Self self, Region destination, Region source) {
    headrace::copy(span_of(destination), span_of(source), self.view());
  };
  const auto prefetch = [](Self self, Region memory, bool to_host) {
    // CUDA refuses to prefetch where pages do not migrate on demand.
    if (cuda::attribute(self.device(), CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) == 0) return;
    cuda::prefetch(span_of(memory), to_host ? Device::host() : self.device(), self);
  };
  nb::class_<Stream>(module, "Stream")
      .def("__init__", make, releases_gil)
      .def("handle", handle)
      .def("done", done, releases_gil)
      .def("copy", copy, releases_gil)
      .def("prefetch", prefetch, releases_gil);
}

}  // namespace

void bind_streams(nb::module_& module) {
  bind_event(module);
  bind_stream(module);
  nb::class_<Hold>(module, "Hold")
      .def(nb::init<StreamName, nb::object>())
      .def("done", &Hold::done, releases_gil);
}

}  // namespace headrace::python
