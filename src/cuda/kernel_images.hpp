#pragma once

#include <span>

namespace headrace::cuda {

/// The built-in kernels, compiled for one compute capability.
struct KernelImage {
  int major;
  int minor;
  bool is_ptx;  ///< PTX serves every later GPU; machine code only later minors of its major.
  const void* data;
};

/// Machine code, newest first, then PTX. Its definition is written by tools/compile_kernels.cpp.
[[nodiscard]] std::span<const KernelImage> kernel_images() noexcept;

}  // namespace headrace::cuda
