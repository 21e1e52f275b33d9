#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <headrace/tensor.hpp>

// The strings by which NumPy names element types.
namespace headrace::tensors::npy {

struct ElementType {
  DType dtype = DType::opaque;
  std::uint64_t bits = 0;
  bool is_big_endian = false;  ///< Never for an opaque type, which loads as it is stored.
  bool is_object = false;
};

/// Takes codes such as "<f4", letters such as "<d" and names such as "float32", and the names that
/// ml_dtypes adds. Nothing for any other text.
[[nodiscard]] std::optional<ElementType> parse_type(std::string_view text);

/// Whether the tensor is a void array whose elements may be of this type. NumPy stores the types
/// that it lacks, such as bfloat16, in that way, and no others.
[[nodiscard]] bool is_void_array_of(const TensorInfo& tensor, DType dtype);

}  // namespace headrace::tensors::npy
