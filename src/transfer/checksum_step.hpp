#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/crc.hpp"
#include "transfer/step.hpp"

namespace headrace::transfer {

/// Computes a checksum for each tag.
class ChecksumStep : public Step {
 public:
  /// `wholes` has the places of each tag's parts. A tag whose whole is empty is passed over.
  ChecksumStep(base::crc::Polynomial polynomial, std::vector<std::span<const std::byte>> wholes);

  void run(std::span<const Part> parts) override;
  void launch(std::span<const Part> parts, std::span<std::byte> mailbox,
              StreamView stream) override;
  void collect(std::span<const Part> parts, std::span<std::byte> mailbox) override;

  /// After the last chunk.
  [[nodiscard]] std::uint32_t checksum_of(std::size_t tag) const noexcept;

 private:
  [[nodiscard]] bool wants(const Part& part) const noexcept { return !wholes_[part.tag].empty(); }
  void add(const Part& part, std::uint32_t remainder) noexcept;

  base::crc::Polynomial polynomial_;
  std::vector<std::span<const std::byte>> wholes_;
  std::vector<std::atomic<std::uint32_t>> checksums_;  // Each part's share is XORed in.
};

/// Computes `Report::crc32c` of the memory of a packed extent list.
[[nodiscard]] std::shared_ptr<Step> checksum_step(std::span<const std::byte> memory);

}  // namespace headrace::transfer
