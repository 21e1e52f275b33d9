#include "transfer/routes/staged.hpp"

#include <utility>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace::transfer {

void StagedCopies::add(std::span<const Piece> pieces, std::byte* staging) {
  for (const Piece& piece : pieces) {
    const std::uint64_t runs = piece.is_dense_in_memory() ? 1 : piece.count;
    const std::uint64_t length = piece.is_dense_in_memory() ? piece.bytes() : piece.length;
    for (std::uint64_t run = 0; run < runs; ++run, staging += length) {
      add_run(piece.within(run, 0, length), staging);
    }
  }
}

void StagedCopies::add_run(const Piece& run, std::byte* staging) {
  if (run_.length > 0 && run_.meets_in_memory(run) && staging_ + run_.length == staging) {
    run_.length += run.length;
    return;
  }
  flush();
  run_ = run;
  staging_ = staging;
}

void StagedCopies::flush() {
  const std::uint64_t length = std::exchange(run_.length, 0);
  if (length == 0) return;
  CUdeviceptr to = cuda::device_pointer(run_.memory);
  CUdeviceptr from = cuda::device_pointer(staging_);
  if (direction_ == Direction::write) std::swap(to, from);
  cuda::check(
      cuda::ContextScope { stream_.device() }
      -> copy_async(to, from, length, cuda::handle(stream_)),
      direction_ == Direction::read ? "copy to the GPU" : "copy from the GPU");
}

void copy_staged(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 StreamView stream) {
  StagedCopies copies{direction, stream};
  copies.add(pieces, staging);
  copies.flush();
}

}  // namespace headrace::transfer
