#pragma once

#include <optional>
#include <span>
#include <string_view>

#include <headrace/dtype.hpp>

#include "cuda/kernels/number.hpp"

namespace headrace::tensors {

/// All that is known of a type. A name is empty in a format that lacks it.
struct DTypeTraits {
  DType dtype;
  std::string_view name;
  unsigned bits;
  std::string_view safetensors_name;
  std::string_view numpy_code;  ///< Without the byte order.
  /// What an element is, or each half of a complex one. Packed and opaque types have none.
  std::optional<cuda::Number> number;
};

[[nodiscard]] std::span<const DTypeTraits> all_dtypes() noexcept;
[[nodiscard]] const DTypeTraits& traits_of(DType type) noexcept;

/// A cast of a whole model applies within one family, so that it leaves indices and masks alone.
enum class Family { none, integer, floating, complex };

/// `none` for booleans, and for packed and opaque types.
[[nodiscard]] Family family_of(DType type) noexcept;

/// Whether it is a float so narrow that its values usually come with scales.
[[nodiscard]] bool is_quantized(DType type) noexcept;

/// The type that has `name` in that column.
[[nodiscard]] std::optional<DType> find_dtype(std::string_view DTypeTraits::* column,
                                              std::string_view name) noexcept;

}  // namespace headrace::tensors
