#pragma once

#include <initializer_list>
#include <span>

namespace headrace::cuda {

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

/// Machine code, newest first, then PTX. Its definition is written by tools/compile_kernels.cpp.
[[nodiscard]] std::span<const KernelImage> kernel_images() noexcept;

}  // namespace headrace::cuda
