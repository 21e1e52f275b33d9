#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensors/formats/entry.hpp"

// The structure of a zip archive, as far as `.npz` and PyTorch's files need it.
namespace headrace::tensors::zip {

/// How a kind of record starts, and the size of its fixed part.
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

inline constexpr std::uint64_t max_directory_size = 100'000'000;

struct Member {
  std::string name;
  std::uint64_t offset = 0;  ///< Of its bytes, behind the local header.
  std::uint64_t stored_size = 0;
  std::uint64_t size = 0;
  std::uint32_t checksum = 0;
  bool is_deflated = false;
};

/// The name of the member that starts an archive, as far as `start` has it.
[[nodiscard]] std::string_view first_name(std::string_view start);

/// Throws unless the members lie apart, within the file, and can be read.
[[nodiscard]] std::vector<Member> list(const Fetch& fetch, std::uint64_t file_size,
                                       std::string_view path);

/// A member to write, not compressed: a prefix, then a tensor's bytes.
struct NewMember {
  std::string name;
  std::string prefix;
  std::uint64_t tensor_bytes = 0;
};

/// The layout's checksums are the tensors' CRC-32. Throws for what passes a limit.
[[nodiscard]] Layout lay_out(std::vector<NewMember> members, std::string_view path);

}  // namespace headrace::tensors::zip
