#include "compute/matmul/limit.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/size.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace {
namespace compute::matmul {
namespace {

/// Staging reaches about 0.85 of PCIe's throughput when nothing else holds it up.
constexpr double saturated = 0.75;

double measure_pcie(Device gpu) {
  constexpr std::size_t size = 4 * base::mib;  // The least that saturates PCIe.
  const Buffer from{size, gpu, {.kind = MemoryKind::pinned}};
  Buffer to{size, gpu};
  const Stream stream{gpu};
  Event start{gpu, EventTiming::on};
  Event end{gpu, EventTiming::on};
  double seconds = std::numeric_limits<double>::infinity();
  try {
    for (int round = 0; round < 3; ++round) {
      copy(to, from, stream);  // So that the timed ones are queued when the clock starts.
      start.record(stream);
      copy(to, from, stream);
      copy(to, from, stream);
      end.record(stream);
      seconds = std::min(seconds, end.seconds_since(start));
    }
  } catch (const Error&) {
    cuda::quiesce(stream);
    throw;
  }
  return 2 * size / seconds;
}

}  // namespace

MatmulLimit limit_of(const Stages& stages, const std::function<double()>& pcie_throughput) {
  const Flow& flow = stages.read.seconds >= stages.write.seconds ? stages.read : stages.write;
  if (stages.arithmetic_seconds >= flow.seconds) return MatmulLimit::arithmetic;
  const bool is_of_files = 2 * flow.file_bytes >= flow.bytes;
  // On the host, an array moves only to be converted.
  if (!pcie_throughput) return is_of_files ? MatmulLimit::storage : MatmulLimit::arithmetic;
  if (!is_of_files) return MatmulLimit::link;
  const double speed = static_cast<double>(flow.bytes) / flow.seconds;
  return speed >= saturated * pcie_throughput() ? MatmulLimit::link : MatmulLimit::storage;
}

double pcie_throughput_of(Device gpu) try {
  static std::array<std::atomic<double>, cuda::max_devices> speeds{};
  std::atomic<double>& speed = speeds.at(static_cast<std::size_t>(gpu.index()));
  if (speed.load() == 0) speed.store(measure_pcie(gpu));
  return speed.load();
} catch (const Error&) {
  return std::numeric_limits<double>::infinity();  // The matmul itself has succeeded.
}

}  // namespace compute::matmul

std::string_view to_string(MatmulLimit limit) noexcept {
  return limit == MatmulLimit::storage ? "storage"
         : limit == MatmulLimit::link  ? "link"
                                       : "arithmetic";
}

}  // namespace headrace
