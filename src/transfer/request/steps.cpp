#include "transfer/request/steps.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "cuda/kernels.hpp"

namespace headrace::transfer {
namespace {

constexpr std::uint64_t batch_bytes = 128 * base::mib;
constexpr std::size_t batch_parts = 2048;

}  // namespace

void parts_of(std::span<const Piece> pieces, const std::byte* scratch, std::vector<Part>& parts) {
  parts.clear();
  for (const Piece& piece : pieces) {
    Part* const last = parts.empty() ? nullptr : &parts.back();
    if (last != nullptr && last->tag == piece.tag &&
        last->place + last->bytes.size() == piece.memory) {
      last->bytes = {last->bytes.data(), last->bytes.size() + piece.bytes()};
    } else {
      parts.push_back(
          {piece.tag, piece.memory, {scratch == nullptr ? piece.memory : scratch, piece.bytes()}});
    }
    if (scratch != nullptr) scratch += piece.bytes();
  }
}

ChecksumStep::ChecksumStep(base::crc::Polynomial polynomial,
                           std::vector<std::span<const std::byte>> wholes, bool parts_stay)
    : polynomial_{polynomial},
      wholes_{std::move(wholes)},
      checksums_(wholes_.size()),
      parts_stay_{parts_stay} {
  for (const auto& whole : wholes_) bytes_ += whole.size();
}

void ChecksumStep::run(std::span<const Part> parts) {
  for (const Part& part : parts) {
    if (wants(part)) add(part, base::crc::remainder(polynomial_, part.bytes));
  }
}

void ChecksumStep::launch(std::span<const Part> parts, std::span<std::byte> arguments,
                          StreamView stream) {
  if (!parts_stay_) queue(parts, arguments, stream);
}

void ChecksumStep::collect(std::span<const Part> parts, std::span<std::byte> arguments,
                           StreamView stream) {
  if (!parts_stay_) return fold(parts, arguments);
  const std::vector<Part> batch = save_up(parts);
  const std::size_t most = arguments.size() / sizeof(cuda::CrcTile) / 2;
  for (std::size_t first = 0; first < batch.size(); first += most) {
    const auto some = std::span{batch}.subspan(first, std::min(most, batch.size() - first));
    queue(some, arguments, stream);
    stream.synchronize();
    fold(some, arguments);
  }
}

/// Gives all that has been saved up, once that is a batch or the last of it.
std::vector<Part> ChecksumStep::save_up(std::span<const Part> parts) {
  const std::scoped_lock lock{mutex_};
  for (const Part& part : parts) {
    if (!wants(part)) continue;
    saved_.push_back(part);
    saved_bytes_ += part.bytes.size();
    arrived_bytes_ += part.bytes.size();
  }
  if (saved_bytes_ < batch_bytes && saved_.size() < batch_parts && arrived_bytes_ < bytes_)
    return {};
  saved_bytes_ = 0;
  return std::exchange(saved_, {});
}

void ChecksumStep::queue(std::span<const Part> parts, std::span<std::byte> arguments,
                         StreamView stream) const {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(parts.size());
  for (const Part& part : parts) {
    if (wants(part)) ranges.push_back(part.bytes);
  }
  cuda::CrcBatch{arguments}.launch(polynomial_, ranges, stream);
}

void ChecksumStep::fold(std::span<const Part> parts, std::span<std::byte> arguments) noexcept {
  cuda::CrcBatch batch{arguments};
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

}  // namespace headrace::transfer
