#include "tensors/load/running_checksum.hpp"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "base/crc.hpp"
#include "tensors/load/step.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::tensors {
namespace {

/// Sums one extent. Its rows lie apart in the file, so each gets a checksum of its own first.
class ExtentSum {
 public:
  ExtentSum(const CheckedExtent& checked, bool parts_stay)
      : checksum_{checked.checksum},
        extent_{checked.extent.is_dense_in_file()
                    ? checked.extent.within(0, 0, checked.extent.bytes())
                    : checked.extent},
        rows_{checksum_->polynomial(), places_of_rows(), parts_stay} {}

  /// It takes the parts that `by_row` gives.
  [[nodiscard]] transfer::Step& step() noexcept { return rows_; }

  /// The extent's own parts, cut where its rows end and tagged with their row.
  [[nodiscard]] std::vector<transfer::Part> by_row(std::span<const transfer::Part> parts) const {
    std::vector<transfer::Part> cut;
    for (transfer::Part rest : parts) {
      while (rest.tag == extent_.tag && !rest.bytes.empty()) {
        const auto position = static_cast<std::uint64_t>(rest.place - extent_.memory);
        const auto size = std::min(rest.bytes.size(), extent_.length - (position % extent_.length));
        cut.push_back({static_cast<std::uint32_t>(position / extent_.length), rest.place,
                       rest.bytes.first(size)});
        rest = {rest.tag, rest.place + size, rest.bytes.subspan(size)};
      }
    }
    return cut;
  }

  /// After the last task. Gives the bytes that this has verified.
  [[nodiscard]] std::uint64_t finish() const {
    namespace crc = base::crc;
    const crc::Polynomial polynomial = checksum_->polynomial();
    const std::uint32_t inversions = crc::finish(polynomial, 0, extent_.length);
    const std::uint32_t past_stride = crc::advance(polynomial, crc::one, extent_.file_stride);
    std::uint32_t remainder = 0;
    for (std::uint64_t row = 0; row < extent_.count; ++row) {
      remainder =
          crc::multiply(polynomial, remainder, past_stride) ^ rows_.checksum_of(row) ^ inversions;
    }
    const TensorInfo& tensor = checksum_->tensor();
    const std::uint64_t end = extent_.rows(extent_.count - 1, 1).offset + extent_.length;
    remainder = crc::advance(polynomial, remainder, tensor.offset + tensor.bytes - end);
    return checksum_->add({remainder, extent_.bytes()}) ? tensor.bytes : 0;
  }

 private:
  [[nodiscard]] std::vector<std::span<const std::byte>> places_of_rows() const {
    std::vector<std::span<const std::byte>> places;
    places.reserve(extent_.count);
    for (std::uint64_t row = 0; row < extent_.count; ++row) {
      places.emplace_back(extent_.memory + (row * extent_.length), extent_.length);
    }
    return places;
  }

  std::shared_ptr<RunningChecksum> checksum_;
  transfer::Piece extent_;
  transfer::ChecksumStep rows_;
};

class RunningChecksumStep final : public transfer::Step {
 public:
  RunningChecksumStep(std::shared_ptr<Step> step, std::span<const CheckedExtent> extents)
      : step_{std::move(step)} {
    for (const CheckedExtent& extent : extents) sums_.emplace_back(extent, !step_->delivers());
  }

  [[nodiscard]] bool delivers() const noexcept override { return step_->delivers(); }

  void run(std::span<const transfer::Part> parts) override {
    step_->run(parts);
    for (ExtentSum& sum : sums_) sum.step().run(sum.by_row(parts));
  }

  void launch(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
              StreamView stream) override {
    step_->launch(parts, arguments, stream);
    for (const ExtentRows& batch : batches_of(parts, arguments)) {
      batch.step->launch(batch.rows, batch.arguments, stream);
    }
  }

  void collect(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
               StreamView stream) override {
    step_->collect(parts, arguments, stream);
    for (const ExtentRows& batch : batches_of(parts, arguments)) {
      batch.step->collect(batch.rows, batch.arguments, stream);
    }
  }

  // Damage comes first, since it may be the cause of what the wrapped step finds.
  void verify() const override {
    for (const ExtentSum& sum : sums_) verified_bytes_ += sum.finish();
    step_->verify();
  }

  void add_to(Report& report) const override {
    step_->add_to(report);
    report.verified_bytes += verified_bytes_;
  }

 private:
  /// The rows that one task has of one extent.
  struct ExtentRows {
    Step* step;
    std::vector<transfer::Part> rows;
    std::span<std::byte> arguments;
  };

  std::vector<ExtentRows> batches_of(std::span<const transfer::Part> parts,
                                     std::span<std::byte> arguments) {
    std::vector<ExtentRows> batches;
    std::size_t rows = 0;
    for (ExtentSum& sum : sums_) {
      std::vector<transfer::Part> own = sum.by_row(parts);
      rows += own.size();
      if (!own.empty()) batches.push_back({&sum.step(), std::move(own), arguments});
    }
    if (!delivers() || batches.empty()) return batches;

    // All run at once. They divide the room for checksums, which the load itself is not using.
    constexpr std::size_t tile = sizeof(cuda::CrcTile);
    const std::size_t spare = ((checksum_share(arguments) / tile) - rows) / batches.size();
    for (ExtentRows& batch : batches) {
      batch.arguments = arguments.first((batch.rows.size() + spare) * tile);
      arguments = arguments.subspan(batch.arguments.size());
    }
    return batches;
  }

  std::shared_ptr<Step> step_;
  std::deque<ExtentSum> sums_;
  mutable std::uint64_t verified_bytes_ = 0;
};

}  // namespace

RunningChecksum::RunningChecksum(std::string path, Entry tensor, base::crc::Polynomial polynomial)
    : path_{std::move(path)}, tensor_{std::move(tensor)}, polynomial_{polynomial} {}

bool RunningChecksum::add(Sum part) {
  const std::scoped_lock lock{mutex_};
  sum_.remainder ^= part.remainder;
  sum_.bytes += part.bytes;
  if (part.bytes == 0 || sum_.bytes != tensor_.info.bytes) return false;
  const std::uint32_t found = base::crc::finish(polynomial_, sum_.remainder, sum_.bytes);
  is_verified_ = found == tensor_.encoding.checksum;
  if (is_verified_) return true;
  throw damage_error(path_, tensor_, found);
}

RunningChecksum::Sum RunningChecksum::sum() const {
  const std::scoped_lock lock{mutex_};
  return sum_;
}

std::uint64_t RunningChecksum::verified_bytes() const {
  const std::scoped_lock lock{mutex_};
  return is_verified_ ? sum_.bytes : 0;
}

std::shared_ptr<RunningChecksum> running_checksum_of(const Catalog& catalog, std::size_t number) {
  const TensorInfo& tensor = catalog.tensors[number];
  if (!tensor.has_checksum) return nullptr;
  return std::make_shared<RunningChecksum>(catalog.paths[tensor.file],
                                           Entry{tensor, catalog.encodings[number]},
                                           polynomial_of(catalog.format));
}

std::shared_ptr<transfer::Step> with_running_checksums(std::shared_ptr<transfer::Step> step,
                                                       std::span<const CheckedExtent> extents) {
  if (extents.empty()) return step;
  return std::make_shared<RunningChecksumStep>(std::move(step), extents);
}

}  // namespace headrace::tensors
