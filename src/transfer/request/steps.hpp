#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include <headrace/report.hpp>
#include <headrace/stream.hpp>

#include "base/crc.hpp"
#include "transfer/plan/extents.hpp"

namespace headrace::transfer {

/// Consecutive bytes of a task that have one tag.
struct Part {
  std::uint32_t tag = 0;
  const std::byte* place = nullptr;    ///< Their address in the caller's memory.
  std::span<const std::byte> bytes{};  ///< They are at `place`, or in the engine's copy.
};

/// Replaces `parts` with those of pieces that are dense in memory. The bytes lie back to back at
/// `scratch`, or in their places if that is null.
void parts_of(std::span<const Piece> pieces, const std::byte* scratch, std::vector<Part>& parts);

/// Work on each task as it passes, so that nothing needs a second pass. Tasks come in any order,
/// on many threads at once.
class Step {
 public:
  Step() = default;
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step() = default;

  /// Whether a read's tasks should land in the engine's own memory on the target, for the step to
  /// bring them to the caller's in another form.
  [[nodiscard]] virtual bool delivers() const noexcept { return false; }

  /// Whether a step that delivers has GPU scratch of its own. Any route can fill that as it would
  /// the caller's memory, and the step may keep a task there after `collect`.
  [[nodiscard]] virtual bool has_scratch() const noexcept { return false; }

  /// For such a step: points the pieces of some tasks at scratch, before they are moved.
  virtual void place(std::span<Piece> /*pieces*/, Device /*device*/) {}

  /// Whether it has nothing to do for the tasks, so that the transfer can still be queued.
  [[nodiscard]] virtual bool is_idle() const noexcept { return false; }

  /// For host memory, which includes the staged bytes of a write from a GPU.
  virtual void run(std::span<const Part> parts) = 0;

  /// For GPU memory: queues the work. The mapped memory for `arguments` has 24 bytes for each row
  /// that a task may have, or 64 if the step delivers.
  virtual void launch(std::span<const Part> parts, std::span<std::byte> arguments,
                      StreamView stream) = 0;

  /// Called once that work has run. It may use the arguments again, until it returns. The step must
  /// wait for what it queues on the stream, at the latest in the last call or its destructor.
  virtual void collect(std::span<const Part> parts, std::span<std::byte> arguments,
                       StreamView stream) = 0;

  /// These are called after the last task, if all went well. The first may fail the transfer.
  virtual void verify() const {}
  virtual void add_to(Report& /*report*/) const {}
};

/// Computes a checksum for each tag.
///
/// A kernel behind each task holds up the next copy on its stream, which cost 8% of an H200's
/// PCIe bandwidth. So on a GPU, parts that stay in their places are saved up, and done in large
/// batches.
class ChecksumStep : public Step {
 public:
  /// `wholes` has all the memory of each tag. A tag whose memory is empty gets no checksum.
  /// `parts_stay` says that the bytes remain readable until the end. It is false for a write, and
  /// inside a step that delivers.
  ChecksumStep(base::crc::Polynomial polynomial, std::vector<std::span<const std::byte>> wholes,
               bool parts_stay = true);

  [[nodiscard]] bool is_idle() const noexcept override { return bytes_ == 0; }

  void run(std::span<const Part> parts) override;
  void launch(std::span<const Part> parts, std::span<std::byte> arguments,
              StreamView stream) override;
  void collect(std::span<const Part> parts, std::span<std::byte> arguments,
               StreamView stream) override;

  /// The size of all the wholes.
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }

  /// After the last task.
  [[nodiscard]] std::uint32_t checksum_of(std::size_t tag) const noexcept;

 private:
  [[nodiscard]] bool wants(const Part& part) const noexcept { return !wholes_[part.tag].empty(); }
  void queue(std::span<const Part> parts, std::span<std::byte> arguments, StreamView stream) const;
  void fold(std::span<const Part> parts, std::span<std::byte> arguments) noexcept;
  [[nodiscard]] std::vector<Part> save_up(std::span<const Part> parts);
  void add(const Part& part, std::uint32_t remainder) noexcept;

  base::crc::Polynomial polynomial_;
  std::vector<std::span<const std::byte>> wholes_;
  std::vector<std::atomic<std::uint32_t>> checksums_;  // Each part's share is XORed in.
  bool parts_stay_;
  std::uint64_t bytes_ = 0;

  std::mutex mutex_;
  std::vector<Part> saved_;
  std::uint64_t saved_bytes_ = 0;
  std::uint64_t arrived_bytes_ = 0;
};

}  // namespace headrace::transfer
