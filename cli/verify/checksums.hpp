#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <headrace/model.hpp>

#include "base/size.hpp"
#include "verify/result.hpp"

namespace headrace::verify {

struct ChecksumChecks {
  Device device;
  /// The most that is loaded at once, unless one tensor is larger.
  std::uint64_t batch_size = 256 * base::mib;
  Announce announce{};
};

/// One result for each tensor, in the model's order. One with no stored checksum is skipped.
/// The omitted names follow, of which those that no shard holds fail.
[[nodiscard]] std::vector<Result> check_checksums(const Model& model, const ChecksumChecks& checks);

/// One result for a whole model, which names all that is wrong with it. A model that cannot be
/// opened or read fails, and one with no stored checksums is skipped.
[[nodiscard]] Result check_model(const std::filesystem::path& path, const Engine& engine,
                                 const ChecksumChecks& checks);

}  // namespace headrace::verify
