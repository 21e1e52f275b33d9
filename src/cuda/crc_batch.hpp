#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/stream.hpp>

#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

/// The remainders of many ranges of GPU memory, by one launch. It is a view of mapped kernel
/// arguments, so one object may launch and another collect.
class CrcBatch {
 public:
  /// The arguments have room for more tiles than there will be ranges.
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

}  // namespace headrace::cuda
