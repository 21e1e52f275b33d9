#include "transfer/checksum_step.hpp"

#include <utility>

#include "cuda/crc_batch.hpp"

namespace headrace::transfer {
namespace {

class ReportedChecksum final : public ChecksumStep {
 public:
  explicit ReportedChecksum(std::span<const std::byte> memory)
      : ChecksumStep{base::crc::Polynomial::castagnoli, {memory}} {}

  void add_to(Report& report) const override { report.crc32c = checksum_of(0); }
};

}  // namespace

ChecksumStep::ChecksumStep(base::crc::Polynomial polynomial,
                           std::vector<std::span<const std::byte>> wholes)
    : polynomial_{polynomial}, wholes_{std::move(wholes)}, checksums_(wholes_.size()) {}

void ChecksumStep::run(std::span<const Part> parts) {
  for (const Part& part : parts) {
    if (wants(part)) add(part, base::crc::remainder(polynomial_, part.bytes));
  }
}

void ChecksumStep::launch(std::span<const Part> parts, std::span<std::byte> mailbox,
                          StreamView stream) {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(parts.size());
  for (const Part& part : parts) {
    if (wants(part)) ranges.push_back(part.bytes);
  }
  cuda::CrcBatch{mailbox}.launch(polynomial_, ranges, stream);
}

void ChecksumStep::collect(std::span<const Part> parts, std::span<std::byte> mailbox) {
  cuda::CrcBatch batch{mailbox};
  for (const Part& part : parts) {
    if (wants(part)) add(part, batch.collect(polynomial_, part.bytes.size()));
  }
}

std::uint32_t ChecksumStep::checksum_of(std::size_t tag) const noexcept {
  return checksums_[tag].load();
}

// The inversions go with the first part, so that the workers share that work too.
void ChecksumStep::add(const Part& part, std::uint32_t remainder) noexcept {
  const std::span whole = wholes_[part.tag];
  const auto before = static_cast<std::uint64_t>(part.place - whole.data());
  const std::uint32_t share =
      base::crc::advance(polynomial_, remainder, whole.size() - before - part.bytes.size());
  checksums_[part.tag] ^= before == 0 ? base::crc::finish(polynomial_, share, whole.size()) : share;
}

std::shared_ptr<Step> checksum_step(std::span<const std::byte> memory) {
  return std::make_shared<ReportedChecksum>(memory);
}

}  // namespace headrace::transfer
