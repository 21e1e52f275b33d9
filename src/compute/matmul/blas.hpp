#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include <headrace/dtype.hpp>
#include <headrace/stream.hpp>

namespace headrace::compute::matmul {

/// `sums = left @ right`, or `+=`, in C order. Every number fits 31 bits, and none is 0.
struct Gemm {
  struct Factor {
    const std::byte* data = nullptr;
    std::uint64_t stride = 0;
    bool is_transposed = false;
  };

  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
  std::uint64_t depth = 0;
  Factor left{};
  Factor right{};
  std::byte* sums = nullptr;  ///< float64 for factors of that type, and else float32.
  std::uint64_t sums_stride = 0;
  bool adds = false;
};

/// Runs a `Gemm`: a GPU's is queued on its stream, and the host's is done on return. For one thread
/// at a time.
using Blas = std::function<void(const Gemm&)>;

/// Loads cuBLAS for a GPU's stream, or OpenBLAS for the host's, which has only float32 and float64.
/// Throws `unsupported`, with the command that installs it, if the library is missing.
[[nodiscard]] Blas open_blas(DType factor_type, bool tf32, StreamView stream);

}  // namespace headrace::compute::matmul
