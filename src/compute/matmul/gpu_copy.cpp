#include "compute/matmul/gpu_copy.hpp"

#include <utility>

#include "base/clock.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace::compute::matmul {
namespace {

/// Evenly spaced lines in GPU memory.
struct Lines {
  CUdeviceptr first = 0;
  std::uint64_t stride = 0;
};

CUresult queue_copy(Lines to, Lines from, std::uint64_t length, std::uint64_t count,
                    StreamView stream) {
  const cuda::ContextScope cuda{stream.device()};
  if (count == 1 || (to.stride == length && from.stride == length)) {
    return cuda->copy_async(to.first, from.first, count * length, cuda::handle(stream));
  }
  CUDA_MEMCPY2D all{};
  all.srcMemoryType = all.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  all.srcDevice = from.first;
  all.srcPitch = from.stride;
  all.dstDevice = to.first;
  all.dstPitch = to.stride;
  all.WidthInBytes = length;
  all.Height = count;
  CUresult result = cuda->copy_lines_async(&all, cuda::handle(stream));
  if (result != CUDA_ERROR_INVALID_VALUE) return result;
  // The driver may refuse any stride that it did not choose itself.
  result = CUDA_SUCCESS;
  for (std::uint64_t line = 0; line < count && result == CUDA_SUCCESS; ++line) {
    result = cuda->copy_async(to.first + (line * to.stride), from.first + (line * from.stride),
                              length, cuda::handle(stream));
  }
  return result;
}

}  // namespace

GpuCopy::GpuCopy(const StoredMatrix& matrix, Device device, DType type) : matrix_{&matrix} {
  if (device.is_host() || matrix.device.is_host() || matrix.dtype != type) return;
  crossing_ = cuda::crossing_between(device, matrix.device, matrix.memory.data());
  note_ = cuda::note_on(crossing_, device, matrix.device);
  if (crossing_ != cuda::Crossing::relayed) stream_.emplace(device);
}

Report GpuCopy::move(Direction direction, const Patch& patch, std::byte* tile) const {
  const auto start = base::Clock::now();
  const unsigned size = bits_of(matrix_->dtype) / 8;
  const std::uint64_t stride = matrix_->line_length() * size;
  const std::uint64_t length = patch.run.count * size;
  const std::uint64_t bytes = patch.lines.count * length;
  Lines to{cuda::device_pointer(tile), length};
  Lines from{cuda::device_pointer(matrix_->memory.data()) + (patch.lines.first * stride) +
                 (patch.run.first * size),
             stride};
  if (direction == Direction::write) std::swap(to, from);

  const StreamView stream = stream_.value();  // NOLINT(bugprone-unchecked-optional-access)
  const CUresult result = queue_copy(to, from, length, patch.lines.count, stream);
  stream.synchronize();
  cuda::check(result, "copy a tile");
  return {.bytes = bytes,
          .seconds = base::seconds_since(start),
          .target = stream.device(),
          .routes = {{std::string{to_string(crossing_)}, bytes}}};
}

}  // namespace headrace::compute::matmul
