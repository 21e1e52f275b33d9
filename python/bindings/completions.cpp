// Tells an event loop that transfers have ended, with no thread that waits for them.

#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>

#include <memory>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"
#include "bindings.hpp"
#include "tensors/save/pending_save.hpp"
#include "transfer/access.hpp"

namespace headrace::python {

/// The engine's threads fill it without the GIL, which they could not get during Python's exit.
class Completions::Queue {
 public:
  Queue() {
    if (!event_) throw base::system_error(errno, "await the transfer");
  }

  [[nodiscard]] int descriptor() const noexcept { return event_.get(); }

  void push(std::uint64_t token) {
    const std::scoped_lock lock{mutex_};
    tokens_.push_back(token);
    ::eventfd_write(event_.get(), 1);
  }

  [[nodiscard]] std::vector<std::uint64_t> take() {
    const std::scoped_lock lock{mutex_};
    eventfd_t count = 0;
    ::eventfd_read(event_.get(), &count);
    return std::exchange(tokens_, {});
  }

 private:
  base::Descriptor event_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex_;
  std::vector<std::uint64_t> tokens_;
};

Completions::Completions() : queue_{std::make_shared<Queue>()} {}

void Completions::watch(transfer::Outcome& outcome, std::uint64_t token) const {
  outcome.then([weak = std::weak_ptr{queue_}, token](const transfer::Outcome& /*ended*/) {
    if (const auto queue = weak.lock()) queue->push(token);
  });
}

transfer::Outcome& outcome_of(const Transfer& transfer) {
  return detail::Access::state(transfer)->own().outcome();
}

transfer::Outcome& outcome_of(const PendingSave& save) {
  return detail::Access::state(save)->own().outcome;
}

void Completions::bind(nb::module_& module) {
  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def("fileno", [](const Completions& self) { return self.queue_->descriptor(); })
      .def("take", [](const Completions& self) { return self.queue_->take(); });
}

}  // namespace headrace::python
