#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>

#include "base/size.hpp"

// Tensors that do not fit in memory together, or even alone, pass through it in batches.
namespace headrace::tensors {

/// The most bytes in a batch. It gives each of the engine's 16 threads a task.
inline constexpr std::uint64_t batch_bytes = 32 * base::mib;

/// How many batches are being read at a time, and how many written.
inline constexpr std::size_t batches_in_flight = 4;

/// Consecutive bytes of a tensor in C order.
struct TensorPiece {
  std::size_t tensor = 0;    ///< Its position among all that are read or saved.
  std::uint64_t offset = 0;  ///< In the tensor.
  std::span<std::byte> memory{};
};

struct TensorBatch {
  std::shared_ptr<Buffer> buffer;  ///< The host memory that the pieces lie in.
  std::vector<TensorPiece> pieces{};
};

/// Gives each byte of each tensor once, and then nothing.
using NextBatch = std::function<std::optional<TensorBatch>()>;

/// Reuses the buffers of batches that are gone, since new memory costs a fault for each page.
class BatchPool {
 public:
  [[nodiscard]] TensorBatch empty_batch(std::uint64_t bytes = batch_bytes) {
    for (const std::shared_ptr<Buffer>& buffer : buffers_) {
      if (buffer.use_count() > 1) continue;
      if (buffer->size() < bytes) *buffer = Buffer{bytes, Device::host()};
      return {buffer};
    }
    return {buffers_.emplace_back(std::make_shared<Buffer>(bytes, Device::host()))};
  }

 private:
  std::vector<std::shared_ptr<Buffer>> buffers_;
};

}  // namespace headrace::tensors
