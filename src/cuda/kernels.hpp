#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include <headrace/stream.hpp>

#include "codec/block.hpp"
#include "cuda/kernels/parameters.hpp"

// Launchers of the built-in kernels. The first use on a GPU loads them there.
namespace headrace::cuda {

/// Queues the tiles' remainders. They are in mapped memory, and name GPU memory.
void launch_crc(base::crc::Polynomial polynomial, std::span<CrcTile> tiles, StreamView stream);

/// Queues the conversion of runs that share an order. They are in mapped memory, and must not
/// change until the kernel has run. So are the `overflows`, if the casts are to be checked: the
/// kernel sets the flag of each run that has one.
void launch_convert(std::span<const NumberRun> runs, const Order& order, StreamView stream,
                    bool* overflows = nullptr);

enum class Repack { unpack, pack };

/// Queues the move of rows out of or into the GPU buffer `packed`. `groups` is in mapped memory,
/// and must not change until the kernel has run.
void launch_repack(Repack way, std::span<const RowGroup> groups, std::byte* packed,
                   StreamView stream);

/// These queue the codec's work on blocks. The lists are in mapped memory, and must not change
/// until the kernel has run.
void launch_decode(std::span<codec::BlockDecoding> blocks, bool verifies, StreamView stream);
void launch_encode(std::span<codec::BlockEncoding> blocks, StreamView stream);

/// The remainders of many ranges of GPU memory, by one launch. It is a view of mapped memory,
/// so one object may launch and another collect.
class CrcBatch {
 public:
  /// `arguments` must have room for more tiles than there will be ranges.
  explicit CrcBatch(std::span<std::byte> arguments) noexcept
      : tiles_{reinterpret_cast<CrcTile*>(arguments.data()), arguments.size() / sizeof(CrcTile)} {}

  void launch(base::crc::Polynomial polynomial, std::span<const std::span<const std::byte>> ranges,
              StreamView stream) const;

  /// Once the kernel has run: the remainder of the next range, which has `size` bytes.
  [[nodiscard]] std::uint32_t collect(base::crc::Polynomial polynomial,
                                      std::uint64_t size) noexcept;

 private:
  std::span<CrcTile> tiles_;
};

/// The built-in kernels, compiled for one compute capability.
struct KernelImage {
  int major;
  int minor;
  bool is_ptx;
  const void* data;

  /// PTX runs on every later GPU, and machine code on the later minor versions of its major one.
  /// Tegra's GPUs, as in Jetsons, share machine code with no other.
  [[nodiscard]] bool runs_on(int gpu_major, int gpu_minor) const noexcept {
    const int own = (10 * major) + minor;
    const int gpu = (10 * gpu_major) + gpu_minor;
    if (is_ptx) return own <= gpu;
    for (const int tegra : {53, 62, 72, 87, 101, 110}) {
      if (own == tegra || gpu == tegra) return own == gpu;
    }
    return major == gpu_major && own <= gpu;
  }
};

/// Machine code, newest first, then PTX. The definition is written by tools/compile_kernels.cpp.
[[nodiscard]] std::span<const KernelImage> kernel_images() noexcept;

}  // namespace headrace::cuda
