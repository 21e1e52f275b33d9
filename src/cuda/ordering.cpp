#include "cuda/ordering.hpp"

#include <thread>

#include "base/clock.hpp"
#include "cuda/context.hpp"

namespace headrace::cuda {

bool is_capturing(StreamView stream) {
  CUstreamCaptureStatus status{};
  check(
      ContextScope { stream.device() } -> stream_is_capturing(handle(stream), &status),
      "use the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

unsigned long long stream_id(StreamView stream) {
  unsigned long long id = 0;
  check(ContextScope { stream.device() } -> stream_id(handle(stream), &id), "use the stream");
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

}  // namespace headrace::cuda
