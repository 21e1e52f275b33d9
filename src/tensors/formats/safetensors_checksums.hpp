#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tensors/formats/safetensors.hpp"

// The entry of the metadata that holds the checksums, as docs/reference/stored-formats.md has it.
namespace headrace::tensors::safetensors {

inline constexpr std::string_view checksum_key = "headrace.crc32c";

/// The JSON of a new header, up to the end of that entry. `fill_checksums` completes it.
[[nodiscard]] std::string blank_header_start(std::size_t tensor_count);

/// For a whole header that starts so, with its length before it. It leaves it unmarked.
void fill_checksums(std::string& header, std::span<const std::uint32_t> checksums);

/// Gives such a header the mark of its save, once it has been filled.
void set_mark(std::string& header, std::uint32_t mark);

/// Checksums as a header lists them.
[[nodiscard]] std::string format_checksums(std::span<const std::uint32_t> checksums);

/// The mark of a save, from those lists of all its shards, joined in order.
[[nodiscard]] std::uint32_t mark_of(std::string_view lists);

/// Throws `bad_checksum` if Headrace wrote this JSON, and it has changed since.
void require_intact(std::string_view json, std::string_view path);

/// Takes the entry out of the header's metadata, and applies it if it counts.
void take_checksums(std::string_view json, Header& header);

}  // namespace headrace::tensors::safetensors
