#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

// The records of a zip archive: how each starts, and the size of its fixed part.
namespace headrace::tensors::zip {

struct Record {
  std::string_view signature;
  std::size_t size;
};

inline constexpr Record local_header{"PK\3\4", 30};
inline constexpr Record directory_entry{"PK\1\2", 46};
inline constexpr Record end_record{"PK\5\6", 22};
inline constexpr Record end_record64{"PK\6\6", 56};
inline constexpr Record end_locator64{"PK\6\7", 20};

/// A 32-bit field with this value has its true one in the extra field of this tag.
inline constexpr std::uint64_t see_zip64 = 0xffffffff;
inline constexpr std::uint64_t zip64_tag = 1;

}  // namespace headrace::tensors::zip
