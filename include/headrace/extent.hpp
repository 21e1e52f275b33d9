#pragma once

#include <cstdint>

namespace headrace {

class File;

/// `count` rows of `length` bytes. Row i lies at `offset + i * file_stride` in the file and at
/// `memory + i * memory_stride`. A stride of 0 means that the rows follow one another.
template <typename Memory>
struct BasicExtent {
  const File* file = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  Memory* memory = nullptr;
  std::uint64_t count = 1;
  std::uint64_t file_stride = 0;
  std::uint64_t memory_stride = 0;
};

using Extent = BasicExtent<void>;             ///< For reads.
using ConstExtent = BasicExtent<const void>;  ///< For writes.

}  // namespace headrace
