#pragma once

#include <filesystem>
#include <optional>

#include <headrace/file.hpp>

#include "cluster/agreement.hpp"
#include "compute/matmul/stored_matrix.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::cluster {

/// A `.npy` file that all ranks write under a hidden name. Rank 0 makes it, and puts it in place or
/// removes it. The agreement and the path must outlive it. Both calls end with a meeting.
class SharedResult {
 public:
  SharedResult(Agreement& agreement, const std::filesystem::path& path) noexcept
      : agreement_{&agreement}, path_{&path} {}

  /// Its elements read as zeros. `own` is the part of their bytes that this rank will write.
  [[nodiscard]] compute::matmul::StoredMatrix open(const TensorInfo& product, storage::Range own,
                                                   const Engine& engine);

  void commit();

 private:
  void create(const TensorInfo& product, const Engine& engine);

  Agreement* agreement_;
  const std::filesystem::path* path_;
  std::optional<File> file_;
};

}  // namespace headrace::cluster
