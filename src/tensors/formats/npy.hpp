#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensors/formats/entry.hpp"

namespace headrace::tensors::npy {

inline constexpr std::string_view magic = "\x93NUMPY";
inline constexpr std::size_t start_size = 12;
inline constexpr std::uint64_t max_header_size = 1 << 20;

/// A `.npy` file, or such a member of an archive.
struct Subject {
  std::string_view path;
  std::string_view name;  ///< For its tensor.
  std::uint64_t size = 0;
};

/// Thrown for an array of Python objects, which is sound but must not be loaded.
struct ObjectArrayError : Error {
  explicit ObjectArrayError(const Error& error) : Error{error} {}
};

/// All that comes before the data, from the first `start_size` bytes. Throws unless it can be read.
[[nodiscard]] std::uint64_t header_size(std::string_view start, const Subject& subject);

/// `header` is of that size. The offset counts from its first byte.
[[nodiscard]] Entry parse(std::string_view header, const Subject& subject);

/// Throws for a type that the format lacks. It is padded to at least `least_size` bytes.
[[nodiscard]] std::string header_for(const TensorInfo& tensor, std::string_view path,
                                     std::size_t least_size = 0);

[[nodiscard]] Layout lay_out(const TensorInfo& tensor, std::string_view path);

}  // namespace headrace::tensors::npy
