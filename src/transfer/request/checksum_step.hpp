#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <headrace/counters.hpp>

#include "base/crc.hpp"
#include "transfer/request/step.hpp"

namespace headrace::transfer {

/// Computes a checksum for each tag.
///
/// A kernel behind each chunk holds up the next copy on its stream, which cost 8% of an H200's
/// link. So on a GPU, parts that stay in their places are saved up, and done in large batches.
class ChecksumStep : public Step {
 public:
  /// `wholes` has the places of each tag's parts. A tag whose whole is empty is passed over.
  /// `parts_stay` is false for a write, and inside a step that delivers.
  ChecksumStep(base::crc::Polynomial polynomial, std::vector<std::span<const std::byte>> wholes,
               bool parts_stay = true);

  [[nodiscard]] bool is_idle() const noexcept override { return bytes_ == 0; }

  void run(std::span<const Part> parts) override;
  void launch(std::span<const Part> parts, std::span<std::byte> mailbox,
              StreamView stream) override;
  void collect(std::span<const Part> parts, std::span<std::byte> mailbox,
               StreamView stream) override;

  /// The size of all the wholes.
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }

  /// After the last chunk.
  [[nodiscard]] std::uint32_t checksum_of(std::size_t tag) const noexcept;

 private:
  [[nodiscard]] bool wants(const Part& part) const noexcept { return !wholes_[part.tag].empty(); }
  void queue(std::span<const Part> parts, std::span<std::byte> mailbox, StreamView stream) const;
  void fold(std::span<const Part> parts, std::span<std::byte> mailbox) noexcept;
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

/// Computes `Report::crc32c` of the memory of a packed extent list.
[[nodiscard]] std::shared_ptr<Step> checksum_step(std::span<const std::byte> memory,
                                                  Direction direction);

}  // namespace headrace::transfer
