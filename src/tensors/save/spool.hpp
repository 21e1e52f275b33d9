#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "tensors/save/plan.hpp"

namespace headrace::tensors {

/// Collects tensors in a temporary file until all are known, and then gives them back in batches.
/// It borrows the target and the options.
class Spool {
 public:
  Spool(const SaveTarget& target, const SaveOptions& options, const Engine& engine);

  /// Throws for a tensor that the target cannot store.
  void add(const TensorWrite& tensor);

  [[nodiscard]] const std::vector<TensorInfo>& tensors() const noexcept { return tensors_; }

  /// After the last `add`.
  [[nodiscard]] std::optional<TensorBatch> next_batch();

 private:
  const SaveTarget& target_;
  const SaveOptions& options_;
  File file_;  // It holds the tensors back to back, and is never committed.
  std::vector<TensorInfo> tensors_;
  std::unordered_set<std::string> names_;
  std::uint64_t size_ = 0;

  BatchPool pool_;
  std::uint64_t position_ = 0;  // Of the next batch in the file.
  std::size_t next_tensor_ = 0;
};

}  // namespace headrace::tensors
