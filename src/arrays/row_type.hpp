#pragma once

#include <algorithm>
#include <span>
#include <string>

#include <fmt/core.h>

#include <headrace/tensor.hpp>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"

// Whether tensors can be joined along their first axis, which each must have.
namespace headrace::compute {

[[nodiscard]] inline bool have_like_rows(const TensorInfo& one, const TensorInfo& other) {
  return one.dtype == other.dtype && one.numpy_type == other.numpy_type &&
         std::ranges::equal(std::span{one.shape}.subspan(1), std::span{other.shape}.subspan(1));
}

/// "float32 of shape [5, 3]".
[[nodiscard]] inline std::string describe_rows(const TensorInfo& tensor) {
  const std::string type = tensor.dtype == DType::opaque ? base::printable(tensor.numpy_type)
                                                         : std::string{to_string(tensor.dtype)};
  return fmt::format("{} of shape {}", type, tensors::format_shape(tensor.shape));
}

}  // namespace headrace::compute
