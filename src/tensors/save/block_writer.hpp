#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "tensors/save/write_queue.hpp"

namespace headrace::tensors {

/// Appends encoded blocks to one file after another, though nobody knows how long a file will be.
/// It collects them in a ring of buffers, so that the disk gets large, aligned, direct writes.
class BlockWriter {
 public:
  /// The buffers are pinned if `device` is a GPU. `total_bytes` are those of all tensors.
  BlockWriter(Device device, std::uint64_t total_bytes, const SaveOptions& options,
              const Engine& engine);

  /// Starts a file, whose blocks begin at `offset` and take at most `most_bytes`. It may write
  /// zeros before them, and borrows the file until `close`.
  void open(const File& file, std::uint64_t offset, std::uint64_t most_bytes);

  /// The offset of the next block.
  [[nodiscard]] std::uint64_t end() const noexcept { return start_ + used_; }

  /// Where the next block goes. A whole batch fits there.
  [[nodiscard]] std::byte* room() noexcept { return buffer() + used_; }

  /// Takes `bytes` from the room, which are `tensor_bytes` when decoded. They must be complete.
  void append(std::size_t bytes, std::uint64_t tensor_bytes);

  /// Starts the file's last write.
  void close();

  /// These are as in `WriteQueue`.
  [[nodiscard]] Report finish() { return writes_.finish(); }
  void report_progress() const { writes_.report_progress(); }

 private:
  [[nodiscard]] std::byte* buffer() noexcept;
  void write_up_to(std::uint64_t offset);
  void allocate_ahead();

  const Engine& engine_;
  Buffer ring_;
  WriteQueue writes_;  // It follows the ring, so that the writes end before that is freed.
  std::size_t turn_ = 0;

  const File* file_ = nullptr;
  std::uint64_t latest_end_ = 0;  // Of the file, if no block shrinks.
  std::uint64_t allocated_ = 0;
  std::uint64_t start_ = 0;  // The offset in the file of the current buffer.
  std::size_t used_ = 0;
  std::uint64_t tensor_bytes_ = 0;  // Those that no write counts for yet.
};

}  // namespace headrace::tensors
