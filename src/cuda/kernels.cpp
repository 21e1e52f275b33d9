#include "cuda/kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>
#include <optional>
#include <stdexcept>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/crc.hpp"
#include "cuda/context.hpp"
#include "cuda/driver.hpp"
#include "cuda/ordering.hpp"

namespace headrace::cuda {
namespace {

struct Kernels {
  CUfunction convert = nullptr;
  CUfunction crc = nullptr;
  CUfunction decode = nullptr;
  CUfunction encode = nullptr;
  CUfunction repack = nullptr;
};

Kernels load(Device device) {
  const int major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const auto images = kernel_images();
  const auto image = std::ranges::find_if(
      images, [&](const KernelImage& candidate) { return candidate.runs_on(major, minor); });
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
  check(cuda->module_function(&kernels.convert, module, "headrace_convert"), "find a kernel");
  check(cuda->module_function(&kernels.crc, module, "headrace_crc"), "find a kernel");
  check(cuda->module_function(&kernels.decode, module, "headrace_decode"), "find a kernel");
  check(cuda->module_function(&kernels.encode, module, "headrace_encode"), "find a kernel");
  check(cuda->module_function(&kernels.repack, module, "headrace_repack"), "find a kernel");
  return kernels;
}

/// They stay loaded as long as the primary context lives.
Kernels kernels_on(Device device) {
  struct LoadedKernels {
    std::mutex mutex;
    std::optional<Kernels> kernels;
  };
  static std::array<LoadedKernels, max_devices> entries;
  LoadedKernels& entry = entries.at(static_cast<std::size_t>(device.index()));
  const std::scoped_lock lock{entry.mutex};
  if (!entry.kernels) entry.kernels = load(device);
  return *entry.kernels;
}

template <typename Parameters>
void launch(CUfunction Kernels::* kernel, std::size_t blocks, unsigned threads,
            Parameters parameters, StreamView stream) {
  if (blocks == 0) return;
  const ContextScope cuda{stream.device()};
  std::array<void*, 1> arguments{&parameters};
  check(cuda->launch(kernels_on(stream.device()).*kernel, static_cast<unsigned>(blocks), 1, 1,
                     threads, 1, 1, 0, handle(stream), arguments.data(), nullptr),
        "launch a built-in kernel");
}

}  // namespace

void launch_crc(base::crc::Polynomial polynomial, std::span<CrcTile> tiles, StreamView stream) {
  const CrcParameters parameters{.tiles = device_pointer(tiles.data()), .polynomial = polynomial};
  launch(&Kernels::crc, tiles.size(), crc_threads, parameters, stream);
}

void launch_convert(std::span<const NumberRun> runs, const Order& order, StreamView stream,
                    bool* overflows) {  // NOLINT(*-non-const-parameter): the kernel writes them.
  const ConvertParameters parameters{
      .runs = device_pointer(runs.data()), .overflows = device_pointer(overflows), .order = order};
  launch(&Kernels::convert, runs.size(), convert_threads, parameters, stream);
}

void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream) {
  const RepackParameters parameters{.groups = device_pointer(groups.data()),
                                    .packed = device_pointer(packed),
                                    .is_unpacking = way == Repack::unpack};
  launch(&Kernels::repack, groups.size(), repack_threads, parameters, stream);
}

void launch_decode(std::span<codec::BlockDecoding> blocks, bool verifies, StreamView stream) {
  const DecodeParameters parameters{.blocks = device_pointer(blocks.data()), .verifies = verifies};
  launch(&Kernels::decode, blocks.size(), codec_threads, parameters, stream);
}

void launch_encode(std::span<codec::BlockEncoding> blocks, StreamView stream) {
  const EncodeParameters parameters{.blocks = device_pointer(blocks.data())};
  launch(&Kernels::encode, blocks.size(), codec_threads, parameters, stream);
}

void CrcBatch::launch(base::crc::Polynomial polynomial,
                      std::span<const std::span<const std::byte>> ranges, StreamView stream) const {
  if (ranges.size() >= tiles_.size()) throw std::logic_error{"more ranges than there are tiles"};
  std::uint64_t bytes = 0;
  for (const auto& range : ranges) bytes += range.size();
  // A smaller tile would not repay its lookup table, or its read and write over PCIe. A power
  // of two is the cheapest to advance past.
  constexpr std::size_t enough_tiles = 1024;
  constexpr std::uint64_t smallest_tile = 64 * base::kib;
  const std::uint64_t tile_size = std::bit_ceil(
      std::max(smallest_tile,
               base::divide_up(bytes, std::min(enough_tiles, tiles_.size() - ranges.size()))));

  std::size_t count = 0;
  for (const auto& range : ranges) {
    for (std::uint64_t at = 0; at < range.size(); at += tile_size) {
      tiles_[count++] = {.begin = device_pointer(range.data()) + at,
                         .length = static_cast<unsigned>(std::min(tile_size, range.size() - at)),
                         .remainder = 0};
    }
  }
  launch_crc(polynomial, tiles_.first(count), stream);
}

std::uint32_t CrcBatch::collect(base::crc::Polynomial polynomial, std::uint64_t size) noexcept {
  std::uint32_t remainder = 0;
  for (std::uint64_t done = 0; done < size; tiles_ = tiles_.subspan(1)) {
    const CrcTile& tile = tiles_.front();
    if (done > 0) remainder = base::crc::advance(polynomial, remainder, tile.length);
    remainder ^= tile.remainder;
    done += tile.length;
  }
  return remainder;
}

}  // namespace headrace::cuda
