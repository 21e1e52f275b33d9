#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "base/crc_polynomial.hpp"
#include "tensors/catalog/catalog.hpp"
#include "transfer/request/steps.hpp"

// Checks a tensor that no single transfer reads whole, as in a chunk stream or a matmul.
namespace headrace::tensors {

/// The checksum of a stored tensor, summed from parts that come in any order. Each byte must be in
/// one part only. Threads may share one.
class RunningChecksum {
 public:
  struct Sum {
    std::uint32_t remainder = 0;  ///< Of the tensor, with zeros in the place of all other bytes.
    std::uint64_t bytes = 0;
  };

  /// The tensor has a checksum.
  RunningChecksum(std::string path, Entry tensor, base::crc::Polynomial polynomial);

  [[nodiscard]] const TensorInfo& tensor() const noexcept { return tensor_.info; }
  [[nodiscard]] base::crc::Polynomial polynomial() const noexcept { return polynomial_; }

  /// Gives whether that part completed the tensor. Throws `bad_checksum` if it did, and the tensor
  /// is damaged.
  bool add(Sum part);

  /// Of the parts so far.
  [[nodiscard]] Sum sum() const;

  /// The tensor's size once all of it has agreed with its checksum, and until then 0.
  [[nodiscard]] std::uint64_t verified_bytes() const;

 private:
  std::string path_;
  Entry tensor_;
  base::crc::Polynomial polynomial_;

  mutable std::mutex mutex_;
  Sum sum_;
  bool is_verified_ = false;
};

/// For a tensor of the catalog. Null if it has no stored checksum.
[[nodiscard]] std::shared_ptr<RunningChecksum> running_checksum_of(const Catalog& catalog,
                                                                   std::size_t number);

/// An extent of a transfer that is part of such a tensor. It is dense in memory, and is the only
/// one with its tag.
struct CheckedExtent {
  std::shared_ptr<RunningChecksum> checksum;
  transfer::Piece extent;
};

/// `step` is a `LoadStep` that does not verify. The result does its work, and adds the extents to
/// their checksums when the transfer ends. The transfer that completes a tensor fails if it is
/// damaged, and else reports it as verified.
[[nodiscard]] std::shared_ptr<transfer::Step> with_running_checksums(
    std::shared_ptr<transfer::Step> step, std::span<const CheckedExtent> extents);

}  // namespace headrace::tensors
