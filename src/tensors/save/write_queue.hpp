#pragma once

#include <cstdint>
#include <deque>
#include <functional>

#include <headrace/save.hpp>
#include <headrace/transfer.hpp>

#include "transfer/request/request.hpp"

namespace headrace::tensors {

/// Keeps a few writes from host memory on their way to new files, so that the disk never waits for
/// the next. It reports the progress of the save, and borrows the options and the engine.
class WriteQueue {
 public:
  /// `total_bytes` are those of all tensors.
  WriteQueue(std::uint64_t total_bytes, const SaveOptions& options, const Engine& engine) noexcept
      : options_{options}, engine_{engine}, progress_{.total_bytes = total_bytes} {}

  /// Waits until fewer than `batches_in_flight` writes remain. They leave the queue in order.
  void make_room();

  /// Starts a write, once there is room, that counts for `tensor_bytes` of the progress.
  /// `when_written` is called as it leaves the queue, and may own its memory.
  void start(transfer::Request request, std::uint64_t tensor_bytes,
             std::function<void()> when_written = {});

  /// Waits for all writes, and gives the sum of their reports.
  [[nodiscard]] Report finish();

  /// For a caller that waits for something else.
  void report_progress() const;

 private:
  struct Write {
    std::uint64_t tensor_bytes;
    std::function<void()> when_written;
    Transfer transfer;  // It comes last, so that it ends before its memory is freed.
  };

  void finish_oldest();

  const SaveOptions& options_;
  const Engine& engine_;
  Progress progress_;
  Report report_;
  std::deque<Write> writes_;
};

}  // namespace headrace::tensors
