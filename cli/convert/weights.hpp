#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "convert/reader.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::cli::convert {

/// What the flags of `convert` ask for.
struct Changes {
  std::string prefix;
  std::optional<DType> dtype;
  std::optional<std::uint64_t> max_shard_size;
};

/// The new weights of one model.
class NewWeights {
 public:
  /// It reads no tensor. Throws for a prefix, a cast or a checkpoint that cannot be converted.
  NewWeights(Model model, const Changes& changes);

  /// Those that will be stored.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const noexcept { return tensors_; }

  /// Saves them atomically, and gives the number of their files.
  [[nodiscard]] std::size_t save(const tensors::SaveTarget& target,
                                 std::function<void(Progress)> on_progress) const;

 private:
  Model model_;
  std::vector<TensorInfo> tensors_;
  std::vector<WantedTensor> wanted_;  // What each of them is read from.
  SaveOptions options_;
};

}  // namespace headrace::cli::convert
