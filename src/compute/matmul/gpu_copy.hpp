#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include <headrace/counters.hpp>

#include "compute/matmul/stored_matrix.hpp"
#include "cuda/peers.hpp"

namespace headrace::compute::matmul {

/// Moves patches between a GPU's tiles and an array on that GPU or a peer, which the engine would
/// send through the host.
class GpuCopy {
 public:
  /// For tiles of `type` on `device`. The matrix must outlive it.
  GpuCopy(const StoredMatrix& matrix, Device device, DType type);

  [[nodiscard]] bool is_possible() const noexcept { return stream_.has_value(); }

  /// Why an array on another GPU cannot be copied directly.
  [[nodiscard]] const std::optional<std::string>& note() const noexcept { return note_; }

  /// The patch is dense in `tile`. When it returns or throws, the copies have ended.
  [[nodiscard]] Report move(Direction direction, const Patch& patch, std::byte* tile) const;

 private:
  const StoredMatrix* matrix_;
  cuda::Crossing crossing_ = cuda::Crossing::relayed;
  std::optional<Stream> stream_;
  std::optional<std::string> note_;
};

}  // namespace headrace::compute::matmul
