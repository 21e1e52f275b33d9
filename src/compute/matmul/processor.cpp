#include "compute/matmul/processor.hpp"

#include <algorithm>
#include <span>

#include "base/size.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/load/host_conversion.hpp"

namespace headrace::compute::matmul {
namespace {

/// A conversion is cut into runs, one for each thread block. There are enough to fill a GPU, and
/// none is too short to be worth a block.
constexpr std::size_t most_runs = 1024;
constexpr std::uint64_t shortest_run = 2048;

}  // namespace

Processor::Processor(Device device, Types types, bool tf32)
    : types_{types}, stream_{device}, blas_{open_blas(types.factor, tf32, stream_)} {
  for (std::uint64_t i = 0; i < most_pending; ++i) {
    events_.push_back(
        {.start = Event{device, EventTiming::on}, .end = Event{device, EventTiming::on}});
  }
  if (device.is_host() || types.sum == types.result) return;
  kernel_arguments_ = {
      most_pending * most_runs * sizeof(cuda::NumberRun), device, {MemoryKind::mapped}};
}

void Processor::start(std::uint64_t step, const Gemm& gemm,
                      const std::optional<Conversion>& conversion) {
  StepEvents& events = events_[step % most_pending];
  events.start.record(stream_);
  blas_(gemm);
  events.queued_at = base::Clock::now();
  if (conversion) convert(step, *conversion);
  events.end.record(stream_);
}

bool Processor::is_done(std::uint64_t step) const {
  return events_[step % most_pending].end.done();
}

double Processor::seconds_of(std::uint64_t step) const {
  const StepEvents& events = events_[step % most_pending];
  const double between_events = events.end.seconds_since(events.start);
  if (device().is_host()) return between_events;
  // An idle GPU passes the first event at once, and cuBLAS may then take long to load a kernel.
  return std::min(between_events, base::seconds_since(events.queued_at));
}

void Processor::quiesce() const noexcept {
  if (!device().is_host()) cuda::quiesce(stream_);
}

void Processor::convert(std::uint64_t step, const Conversion& conversion) {
  const auto [sums, result, lines, length, result_stride] = conversion;
  const cuda::Conversion numbers{.from = tensors::traits_of(types_.sum).number.value(),
                                 .to = tensors::traits_of(types_.result).number.value(),
                                 .swaps = false};
  const unsigned size = size_of(numbers.from);
  const std::uint64_t count = lines * length;
  cuda::Order order;
  if (result_stride != length) {
    order = {.rank = 2, .axes = {{length, 1}, {lines, static_cast<long long>(result_stride)}}};
  }
  if (device().is_host()) {
    tensors::convert_on_host(numbers, {sums, count * size}, 0, result, order);
    return;
  }
  const std::uint64_t run_length = std::max(shortest_run, base::divide_up(count, most_runs));
  auto* const all_runs = reinterpret_cast<cuda::NumberRun*>(kernel_arguments_.data());
  const std::span runs{all_runs + (step % most_pending * most_runs),
                       base::divide_up(count, run_length)};
  for (std::uint64_t first = 0; cuda::NumberRun & run : runs) {
    run = {.stored = cuda::device_pointer(sums) + (first * size),
           .origin = cuda::device_pointer(result),
           .first_index = first,
           .count = static_cast<unsigned>(std::min(run_length, count - first)),
           .conversion = numbers};
    first += run_length;
  }
  cuda::launch_convert(runs, order, stream_);
}

}  // namespace headrace::compute::matmul
