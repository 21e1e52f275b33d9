#include "cluster/shared_tensors.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "cluster/exchange.hpp"
#include "cuda/allocation.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"

namespace headrace::cluster {
namespace {

using Holder = Assignment::Holder;

/// Unlike `crc32c`, it pins memory for the kernel arguments once for all tensors.
class Checksums {
 public:
  std::uint32_t remainder_of(std::span<const std::byte> memory) {
    constexpr auto polynomial = base::crc::Polynomial::castagnoli;
    const Device device = cuda::device_of(memory);
    if (device.is_host()) return base::crc::remainder(polynomial, memory);
    Buffer& arguments =
        arguments_
            .try_emplace(device, 16 * base::kib, device, BufferOptions{.kind = MemoryKind::mapped})
            .first->second;
    const StreamView stream = cuda::default_stream(device);
    cuda::CrcBatch{arguments}.launch(polynomial, {&memory, 1}, stream);
    stream.synchronize();
    return cuda::CrcBatch{arguments}.collect(polynomial, memory.size());
  }

 private:
  std::map<Device, Buffer> arguments_;
};

/// From the parts, one after another, to the whole in C order.
Buffer interleave(const Assignment& assignment, Buffer parts) {
  const auto outer = std::span{assignment.whole.shape}.first(assignment.split_axis.value());
  const std::uint64_t lines =
      std::reduce(outer.begin(), outer.end(), std::uint64_t{1}, std::multiplies{});
  if (lines == 1) return parts;
  Buffer whole{parts.size(), Device::host()};
  const std::byte* from = parts.data();
  std::byte* to = whole.data();
  for (const Holder& holder : assignment.holders) {
    if (holder.bytes % lines != 0) {
      throw Error{{.code = ErrorCode::unsupported,
                   .operation = "join the tensor " + tensors::quote_name(assignment.whole.name),
                   .cause = fmt::format("the parts split bytes of packed {}",
                                        to_string(assignment.whole.dtype))}};
    }
    const std::uint64_t length = holder.bytes / lines;
    for (std::uint64_t line = 0; line < lines; ++line, from += length) {
      std::memcpy(to + (line * (whole.size() / lines)), from, length);
    }
    to += length;
  }
  return whole;
}

}  // namespace

void require_equal_replicas(Agreement& agreement, std::span<const Assignment> assignments,
                            std::span<const TensorWrite> own, std::string_view path) {
  const auto messages = agreement.all_gather([&](Message& message) {
    Checksums checksums;
    for (const Assignment& assignment : assignments) {
      const auto held =
          std::ranges::find(assignment.holders, agreement.ranks().rank(), &Holder::rank);
      if (!assignment.is_replicated() || held == assignment.holders.end()) continue;
      message.add(checksums.remainder_of(own[held->offer].memory));
    }
  });
  std::vector<Fields> by_rank(messages.begin(), messages.end());
  for (const Assignment& assignment : assignments) {
    if (!assignment.is_replicated()) continue;
    const std::size_t first = assignment.holders.front().rank;
    const std::uint64_t expected = by_rank[first].number();
    for (const Holder& holder : std::span{assignment.holders}.subspan(1)) {
      if (by_rank[holder.rank].number() == expected) continue;
      throw tensors::save_refusal(
          path,
          fmt::format("the tensor {} differs between ranks {} and {}",
                      tensors::quote_name(assignment.whole.name), first, holder.rank),
          "Give it on one rank only, or under a name for each, or give the axis that it is split "
          "along");
    }
  }
}

std::vector<Buffer> join_parts(Agreement& agreement, std::span<const Assignment> assignments,
                               std::span<const TensorWrite> own) {
  const std::size_t self = agreement.ranks().rank();
  std::vector<Buffer> joined(assignments.size());
  std::vector<Runs> runs(agreement.ranks().size());
  Device gpu;
  const auto arrange = [&](const Assignment& assignment, Buffer& parts) {
    const std::size_t writer = assignment.holders[assignment.writer].rank;
    if (writer == self) parts = Buffer{assignment.whole.bytes, Device::host()};
    std::byte* place = parts.data();
    for (const Holder& holder : assignment.holders) {
      const auto part = holder.rank == self ? own[holder.offer].memory : std::span<std::byte>{};
      if (gpu.is_host()) gpu = cuda::device_of(part);
      if (holder.rank != writer) {
        auto* const memory = holder.rank == self ? const_cast<std::byte*>(part.data()) : place;
        runs[holder.rank].push_back({memory, holder.bytes});
      } else if (writer == self) {
        copy({place, holder.bytes}, part);
      }
      if (writer == self) place += holder.bytes;
    }
  };
  agreement.try_local([&] {
    for (std::size_t i = 0; i < assignments.size(); ++i) {
      if (assignments[i].is_joined() && assignments[i].whole.bytes > 0) {
        arrange(assignments[i], joined[i]);
      }
    }
  });
  agreement.barrier();
  exchange(agreement, runs, gpu, [](std::uint64_t) {});
  agreement.try_local([&] {
    for (std::size_t i = 0; i < assignments.size(); ++i) {
      if (joined[i].size() > 0) joined[i] = interleave(assignments[i], std::move(joined[i]));
    }
  });
  agreement.barrier();
  return joined;
}

}  // namespace headrace::cluster
