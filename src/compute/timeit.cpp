#include "compute/timeit.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>
#include <headrace/timeit.hpp>

#include "base/clock.hpp"
#include "base/thread.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace {
namespace {

using compute::quantile;
using cuda::check;
using Work = std::function<void()>;

/// The GPUs on which this process has a context. It starts neither the driver nor a context.
std::vector<Device> gpus_in_use() {
  const cuda::Driver* const api = cuda::running_driver();
  int count = 0;
  if (api != nullptr) check(api->device_count(&count), "count the GPUs");
  std::vector<Device> gpus;
  for (int index = 0; index < count; ++index) {
    CUdevice handle{};
    unsigned flags = 0;
    int is_active = 0;
    check(api->device_get(&handle, index), "find the GPU");
    check(api->context_state(handle, &flags, &is_active), "find the GPU");
    if (is_active != 0) gpus.push_back(Device::cuda(index));
  }
  return gpus;
}

/// Waits for all streams, since only that reveals work which the timed stream does not see.
void wait_for(const std::vector<Device>& gpus) {
  for (const Device gpu : gpus) {
    const cuda::ContextScope cuda{gpu};
    check(cuda->context_synchronize(), "finish the GPU's work");
  }
}

struct HostTimes {
  std::vector<double> launches;
  std::vector<double> totals;
  bool left_work_queued = false;  ///< On the stream that was watched, after any call.
};

HostTimes by_host(const Work& work, std::size_t repeats, const std::vector<Device>& gpus,
                  std::optional<StreamView> watched = {}) {
  HostTimes times;
  for (std::size_t i = 0; i < repeats; ++i) {
    const auto start = base::Clock::now();
    work();
    times.launches.push_back(base::seconds_since(start));
    if (watched && !watched->done()) times.left_work_queued = true;
    wait_for(gpus);
    times.totals.push_back(base::seconds_since(start));
  }
  return times;
}

/// Blocks a stream while it lives, so that the GPU never waits for the host between two events.
/// Work that waits for the GPU would deadlock, so a thread unblocks the stream after a timeout.
class StreamBlocker {
 public:
  StreamBlocker(StreamView stream, std::uint32_t& flag, double timeout_seconds) : flag_{flag} {
    flag_.store(0);
    const std::shared_future<void> ended = ended_.get_future();
    watchdog_ = base::start_thread("headrace-timeit", [this, ended, timeout_seconds] {
      ended.wait_for(std::chrono::duration<double>{timeout_seconds});
      flag_.store(1);
    });
    try {
      const cuda::ContextScope cuda{stream.device()};
      check(cuda->stream_wait_value(cuda::handle(stream), cuda::device_pointer(&flag), 1,
                                    CU_STREAM_WAIT_VALUE_GEQ),
            "hold a stream");
    } catch (...) {
      unblock();
      throw;
    }
  }
  StreamBlocker(const StreamBlocker&) = delete;
  StreamBlocker& operator=(const StreamBlocker&) = delete;
  ~StreamBlocker() { unblock(); }

  [[nodiscard]] bool is_blocking() const noexcept { return flag_.load() == 0; }

 private:
  void unblock() noexcept {
    ended_.set_value();
    watchdog_.join();
  }

  std::atomic_ref<std::uint32_t> flag_;
  std::promise<void> ended_;
  std::thread watchdog_;
};

class EventTimer {
 public:
  EventTimer(StreamView stream, bool flush_cache, double timeout_seconds)
      : stream_{stream},
        timeout_seconds_{timeout_seconds},
        flag_{sizeof(std::uint32_t), stream.device(), {.kind = MemoryKind::mapped}},
        filler_{flush_cache ? cache_size(stream.device()) : 0, stream.device()},
        start_{stream.device(), EventTiming::on},
        stop_{stream.device(), EventTiming::on} {}
  EventTimer(const EventTimer&) = delete;
  EventTimer& operator=(const EventTimer&) = delete;
  ~EventTimer() { cuda::quiesce(stream_); }  // It may still be reading the flag.

  /// Empty if the work waits for the GPU.
  std::vector<double> samples(const Work& work, std::size_t repeats) {
    std::vector<double> seconds;
    // A busy host can exceed the timeout once or twice.
    for (int misses = 0; seconds.size() < repeats;) {
      const bool was_held = queue(work);
      wait_for(gpus_in_use());
      misses = was_held ? 0 : misses + 1;
      if (misses == 3) return {};
      if (was_held) seconds.push_back(stop_.seconds_since(start_));
    }
    return seconds;
  }

 private:
  static std::size_t cache_size(Device device) {
    return static_cast<std::size_t>(cuda::attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
  }

  bool queue(const Work& work) {
    fill(filler_, 0, stream_);
    const StreamBlocker blocker{stream_, *reinterpret_cast<std::uint32_t*>(flag_.data()),
                                timeout_seconds_};
    start_.record(stream_);
    work();
    stop_.record(stream_);
    return blocker.is_blocking();
  }

  StreamView stream_;
  double timeout_seconds_;
  Buffer flag_;
  Buffer filler_;
  Event start_;
  Event stop_;
};

/// Empty if the events do not enclose the whole work.
std::vector<double> by_events(const Work& work, std::size_t repeats, const HostTimes& warm,
                              StreamView stream, bool flush_cache) {
  const double launch = quantile(warm.launches, 0.5);
  const std::vector<double> samples =
      EventTimer{stream, flush_cache, (2 * launch) + 0.02}.samples(work, repeats);
  const bool is_seen = !samples.empty() && compute::events_saw_the_work(
                                               {.between_events = quantile(samples, 0.5),
                                                .launch = launch,
                                                .call_and_wait = std::ranges::min(warm.totals)});
  return is_seen ? samples : std::vector<double>{};
}

}  // namespace

double compute::quantile(std::vector<double> samples, double share) {
  std::ranges::sort(samples);
  const double place = share * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  return std::lerp(samples[below], samples[std::min(below + 1, samples.size() - 1)],
                   place - std::floor(place));
}

bool compute::events_saw_the_work(const CallTimes& times) noexcept {
  constexpr double longest_launch = 200e-6;
  constexpr double cost_of_waiting = 30e-6;
  const auto [work, launch, call_and_wait] = times;
  const bool host_did_the_work = launch > std::max(work, longest_launch);
  const bool more_ran_elsewhere = call_and_wait > launch + (1.25 * work) + cost_of_waiting;
  return !host_did_the_work && !more_ran_elsewhere;
}

std::string to_string(const Timings& timings) {
  return fmt::format("{} {} (noise {:.1f}%, {} runs); the call returns in {}; the first took {}",
                     base::format_time(timings.seconds),
                     timings.by_events ? "on the GPU" : "by the host's clock", 100 * timings.noise,
                     timings.samples.size(), base::format_time(timings.launch_seconds),
                     base::format_time(timings.first_call_seconds));
}

Timings timeit(const Work& work, const TimeitOptions& options) {
  if (options.repeats == 0U) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "time the work",
                 .cause = "repeats is 0",
                 .hint = "Give at least 1"}};
  }
  Timings timings;
  wait_for(gpus_in_use());
  const auto start = base::Clock::now();
  work();
  const std::vector<Device> gpus = gpus_in_use();  // The first call may have started one.
  wait_for(gpus);
  timings.first_call_seconds = base::seconds_since(start);

  const StreamView stream =
      options.stream.value_or(cuda::default_stream(gpus.empty() ? Device::host() : gpus.front()));
  HostTimes host = by_host(work, std::max<std::size_t>(options.warmup, 1), gpus, stream);
  const std::size_t repeats = options.repeats.value_or(
      static_cast<std::size_t>(std::clamp(0.2 / std::ranges::min(host.totals), 3.0, 200.0)));
  if (host.left_work_queued) {
    timings.samples = by_events(work, repeats, host, stream, options.flush_cache);
  }
  timings.by_events = !timings.samples.empty();
  if (!timings.by_events) {
    host = by_host(work, repeats, gpus);
    timings.samples = host.totals;
  }
  timings.seconds = quantile(timings.samples, 0.5);
  const double spread = quantile(timings.samples, 0.75) - quantile(timings.samples, 0.25);
  timings.noise = timings.seconds > 0 ? spread / timings.seconds : 0;
  timings.launch_seconds = quantile(host.launches, 0.5);
  return timings;
}

}  // namespace headrace
