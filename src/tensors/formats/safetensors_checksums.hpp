#pragma once

#include <string_view>

// The stored checksums: under this key in the metadata, the version and then eight hex digits for
// each tensor, in the order of the header.
namespace headrace::tensors::safetensors {

inline constexpr std::string_view metadata_key = "__metadata__";
inline constexpr std::string_view checksum_key = "headrace.crc32c";
inline constexpr std::string_view checksum_version = "1:";
inline constexpr std::size_t checksum_digits = 8;

/// They count only in a header that starts thus. Tools copy metadata along with tensors that they
/// changed, but none writes this white space. It is not first, since some readers look for `{"`.
inline constexpr std::string_view own_header_start = "{\"__metadata__\":\t \t{";

}  // namespace headrace::tensors::safetensors
