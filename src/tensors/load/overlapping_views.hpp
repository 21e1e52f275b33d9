#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensors/load/selection.hpp"

namespace headrace::tensors {

/// Where a tensor lies among the stored elements of its group.
struct StoredView {
  std::string name;  ///< As the selection has it.
  std::uint64_t offset = 0;
  std::vector<std::uint64_t> strides;
};

/// Groups the selection's names whose tensors span common bytes of a PyTorch file. A view with gaps
/// or repeats may be a group by itself, while one dense tensor and its ties are none.
[[nodiscard]] std::vector<std::vector<StoredView>> overlapping_views(const Selection& selection);

}  // namespace headrace::tensors
