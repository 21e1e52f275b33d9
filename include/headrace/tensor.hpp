#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <headrace/dtype.hpp>
#include <headrace/export.hpp>

namespace headrace {

using Shape = std::vector<std::uint64_t>;
using Strides = std::vector<std::int64_t>;  ///< In elements, one for each axis.
using Metadata = std::map<std::string, std::string, std::less<>>;

/// What a header says of a tensor.
struct TensorInfo {
  std::string name{};
  DType dtype{};
  Shape shape{};
  std::uint64_t bytes = 0;
  /// For `DType::opaque`: the `descr` of its `.npy` header, as a Python literal.
  std::string numpy_type{};
  std::size_t file = 0;       ///< An index into `Model::files`.
  std::uint64_t offset = 0;   ///< In that file: of its first element, block or compressed member.
  bool has_checksum = false;  ///< Whether a load can check it.
  /// What its blocks take, if it is in an `.hrz` file.
  std::optional<std::uint64_t> compressed_bytes{};
};

/// A further name for a stored tensor, as a model's output layer may be for its embedding.
struct Tie {
  std::string name{};
  std::string to{};  ///< The name of the stored tensor.
};

/// Python's `start:stop:step`.
struct Range {
  std::optional<std::int64_t> start{};
  std::optional<std::int64_t> stop{};
  std::int64_t step = 1;

  friend auto operator<=>(const Range&, const Range&) = default;
};

/// Python's `...`.
struct Ellipsis {
  friend auto operator<=>(Ellipsis, Ellipsis) = default;
};

/// Python's `None`.
struct NewAxis {
  friend auto operator<=>(NewAxis, NewAxis) = default;
};

/// Part of a tensor, by NumPy's basic indexing. Empty means all of it.
using Slice = std::vector<std::variant<std::int64_t, Range, Ellipsis, NewAxis>>;

/// Throws `out_of_range` for indices that do not fit the tensor, and `invalid_argument` for a step
/// of 0.
[[nodiscard]] HEADRACE_API Shape shape_of(const TensorInfo& tensor, const Slice& slice);

/// The memory that a slice of the tensor takes, as `dtype` if there is one. Throws as `shape_of`
/// does, and `unsupported` for a cast that cannot be made or a slice that passes a limit.
///
/// Booleans, integers and floats of 8 bits or more can be cast to each other, except to
/// `float8_e8m0fnu`. So can the two complex types. A slice of a packed type must cover whole bytes.
/// A slice may need at most 4,194,304 strided ranges, which only steps on many axes can exceed.
[[nodiscard]] HEADRACE_API std::uint64_t bytes_of(const TensorInfo& tensor, const Slice& slice,
                                                  std::optional<DType> dtype = {});

}  // namespace headrace
