#include "tensors/save/block_writer.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/system_error.hpp"
#include "storage/local/blocks.hpp"
#include "tensors/save/encoder.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

/// Batches are collected until they make a write of this size.
constexpr std::size_t smallest_write = 4 * base::mib;

/// A write ends at a multiple of this in its file, which leaves no task too short to be direct.
constexpr std::size_t write_unit = base::mib;

constexpr std::size_t ring_buffer_size = smallest_write + batch_bytes;

/// Allocating waits for all direct writes to the file, which leaves the disk idle for a moment.
constexpr std::uint64_t allocation_step = base::gib;

void cut_off_after(std::uint64_t size, const File& file) {
  const auto open = detail::Access::source(file)->local()->open();
  if (open->version().size <= size) return;
  const auto cut = [&] { return ::ftruncate(open->buffered().get(), static_cast<off_t>(size)); };
  if (base::uninterrupted(cut) != 0) throw base::system_error(errno, "write", file.path().native());
}

}  // namespace

BlockWriter::BlockWriter(Device device, std::uint64_t total_bytes, const SaveOptions& options,
                         const Engine& engine)
    : engine_{engine},
      ring_{delivery_memory(batches_in_flight * ring_buffer_size, device)},
      writes_{total_bytes, options, engine} {}

void BlockWriter::open(const File& file, std::uint64_t offset, std::uint64_t most_bytes) {
  file_ = &file;
  latest_end_ = offset + most_bytes;
  allocated_ = 0;
  start_ = base::align_down(offset, storage::block_size);
  used_ = offset - start_;
  std::memset(buffer(), 0, used_);
}

void BlockWriter::append(std::size_t bytes, std::uint64_t tensor_bytes) {
  used_ += bytes;
  tensor_bytes_ += tensor_bytes;
  if (used_ < smallest_write) return;
  if (end() > allocated_) allocate_ahead();
  // Something always remains for the last write.
  write_up_to(base::align_down(end() - 1, write_unit));
}

void BlockWriter::close() {
  cut_off_after(end(), *file_);
  write_up_to(end());
}

std::byte* BlockWriter::buffer() noexcept {
  return ring_.data() + (turn_ % batches_in_flight * ring_buffer_size);
}

void BlockWriter::write_up_to(std::uint64_t offset) {
  const std::span written{buffer(), offset - start_};
  transfer::Request request{Direction::write,
                            {&detail::Access::source(*file_), 1},
                            detail::Access::runtime(engine_).ledger};
  request.set_range(written, start_);
  writes_.start(std::move(request), std::exchange(tensor_bytes_, 0));
  // The ring has a buffer for each place in the queue, so room there means that the next is free.
  writes_.make_room();
  ++turn_;
  start_ = offset;
  used_ -= written.size();
  std::memcpy(buffer(), written.data() + written.size(), used_);
}

void BlockWriter::allocate_ahead() {
  allocated_ = std::min(latest_end_, end() + allocation_step);
  const storage::Range range{start_, allocated_ - start_};
  try {
    storage::require_within_size_limit(file_->path().native(), range.end());
    detail::Access::source(*file_)->reserve({&range, 1}, range.end());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The file may need less than was asked for. Each write allocates its own range, or fails.
  }
}

}  // namespace headrace::tensors
