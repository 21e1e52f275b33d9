#include "cuda/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <optional>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/crc32c.hpp"
#include "base/crc32c_polynomial.hpp"
#include "cuda/context.hpp"
#include "cuda/kernel_images.hpp"
#include "cuda/ordering.hpp"

namespace headrace::cuda {
namespace {

struct Kernels {
  CUfunction crc32c = nullptr;
  CUfunction repack = nullptr;
};

Kernels load(Device device) {
  const int major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const auto images = kernel_images();
  const auto image = std::ranges::find_if(images, [&](const KernelImage& candidate) {
    return candidate.major == major ? candidate.minor <= minor
                                    : candidate.is_ptx && candidate.major < major;
  });
  if (image == images.end()) {
    throw Error{
        {.code = ErrorCode::unsupported,
         .operation = fmt::format("run a kernel on {}", to_string(device)),
         .cause = fmt::format("this build has none for compute capability {}.{}", major, minor),
         .hint = "Build with NVRTC 12, as scripts/build does"}};
  }
  const ContextScope cuda{device};
  CUmodule module = nullptr;
  Kernels kernels;
  check(cuda->module_load(&module, image->data), "load the built-in kernels");
  check(cuda->module_function(&kernels.crc32c, module, "headrace_crc32c"), "find a kernel");
  check(cuda->module_function(&kernels.repack, module, "headrace_repack"), "find a kernel");
  return kernels;
}

/// They stay loaded as long as the primary context lives.
Kernels kernels_on(Device device) {
  struct Entry {
    std::mutex mutex;
    std::optional<Kernels> kernels;
  };
  static std::array<Entry, max_devices> entries;
  Entry& entry = entries.at(static_cast<std::size_t>(device.index()));
  const std::scoped_lock lock{entry.mutex};
  if (!entry.kernels) entry.kernels = load(device);
  return *entry.kernels;
}

template <typename Parameters>
void launch(CUfunction Kernels::* kernel, std::size_t blocks, unsigned threads,
            Parameters parameters, StreamView stream) {
  const ContextScope cuda{stream.device()};
  std::array<void*, 1> arguments{&parameters};
  check(cuda->launch(kernels_on(stream.device()).*kernel, static_cast<unsigned>(blocks), 1, 1,
                     threads, 1, 1, 0, handle(stream), arguments.data(), nullptr),
        "launch a built-in kernel");
}

struct Tiling {
  Crc32cParameters parameters;
  std::size_t tiles;
};

Tiling tile(std::span<const std::byte> memory, std::span<const std::byte> results) {
  constexpr std::size_t max_tiles = (crc32c_result_size / sizeof(std::uint32_t)) - 1;
  constexpr std::uint64_t min_rounds = 16;  // Fewer would not repay a block's table.
  const Address begin = device_pointer(memory.data());
  const Address end = begin + memory.size();
  const Address tail = std::max<Address>(begin, base::align_down(end, crc32c_word_size));
  const std::uint64_t rounds = base::divide_up(tail - begin, crc32c_round_size);
  const std::uint64_t rounds_per_tile = std::max(min_rounds, base::divide_up(rounds, max_tiles));
  return {
      .parameters = {.begin = begin,
                     .tail = tail,
                     .end = end,
                     .results = device_pointer(results.data()),
                     .rounds_per_tile = rounds == 0 ? 0 : static_cast<unsigned>(rounds_per_tile)},
      .tiles = std::max<std::size_t>(1, base::divide_up(rounds, rounds_per_tile))};
}

}  // namespace

void launch_crc32c(std::span<const std::byte> memory, std::span<std::byte> results,
                   StreamView stream) {
  const Tiling tiling = tile(memory, results);
  launch(&Kernels::crc32c, tiling.tiles, crc32c_threads, tiling.parameters, stream);
}

std::uint32_t collect_crc32c(std::span<const std::byte> memory,
                             std::span<const std::byte> results) {
  namespace crc = base::crc32c;
  const auto result = [&](std::size_t index) {
    std::uint32_t value = 0;
    std::memcpy(&value, &results[index * sizeof value], sizeof value);
    return value;
  };
  const auto [parameters, tiles] = tile(memory, results);
  const std::uint32_t past_tile =
      crc::factor_for(std::uint64_t{parameters.rounds_per_tile} * crc32c_round_size);
  std::uint32_t remainder = 0;
  for (std::size_t i = 0; i < tiles; ++i)
    remainder = crc::multiply(remainder, past_tile) ^ result(i);
  return crc::advance(remainder, parameters.end - parameters.tail) ^ result(tiles);
}

void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream) {
  if (groups.empty()) return;
  const RepackParameters parameters{.groups = device_pointer(groups.data()),
                                    .packed = device_pointer(packed),
                                    .is_unpacking = way == Repack::unpack};
  launch(&Kernels::repack, groups.size(), repack_threads, parameters, stream);
}

}  // namespace headrace::cuda
