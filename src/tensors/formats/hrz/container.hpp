#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/size.hpp"
#include "codec/block.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/safetensors.hpp"

// An .hrz file holds one safetensors file, with its tensors as compressed blocks. All that comes
// before the blocks is its *front*. docs/reference/hrz.md specifies it.
namespace headrace::tensors::hrz {

/// As a safetensors length, it is far past the limit.
inline constexpr std::string_view signature = "\x89HRZ\r\n\x1a\n";

/// Of one file. They hold 4 TiB.
inline constexpr std::uint64_t max_blocks = std::uint64_t{1} << 24;

[[nodiscard]] constexpr std::uint64_t count_blocks(std::uint64_t tensor_bytes) noexcept {
  return (tensor_bytes + codec::block_size - 1) / codec::block_size;
}

/// What a block takes in its file.
[[nodiscard]] constexpr std::uint64_t padded_size(const codec::BlockCode& code) noexcept {
  return base::align_up(code.stored_size, codec::block_alignment);
}

[[nodiscard]] codec::NumberLayout number_layout_of(DType type) noexcept;

/// The CRC-32C of a tensor, from those of all its blocks.
[[nodiscard]] std::uint32_t checksum_of(std::span<const StoredBlock> blocks,
                                        std::uint64_t tensor_bytes) noexcept;

/// The offset of the first block, for a safetensors header that takes `header_size` bytes with its
/// length. It is a multiple of `codec::block_alignment`. Throws for too many blocks.
[[nodiscard]] std::uint64_t front_size(std::uint64_t header_size,
                                       std::span<const TensorInfo> tensors, std::string_view path);

/// The front of a new file. `header` is a safetensors header with its length and padding. `tensors`
/// and their `blocks` are in the order of its JSON. The blocks may lie in any order and with gaps,
/// but the file must end with the padding of the last.
[[nodiscard]] std::string format_front(std::string_view header, std::span<const TensorInfo> tensors,
                                       std::span<const std::vector<StoredBlock>> blocks);

[[nodiscard]] bool recognises(std::string_view start);

/// Every entry has a checksum and its blocks. Names are not checked for repeats. It fetches twice.
[[nodiscard]] safetensors::Header parse(const Fetch& fetch, std::uint64_t file_size,
                                        std::string_view path);

/// The safetensors file that an .hrz file holds.
struct Original {
  std::string header;                  ///< With its length and padding.
  std::uint64_t size = 0;              ///< Of the whole file.
  std::vector<std::uint64_t> offsets;  ///< Of each tensor there, in the order of the header.
};

[[nodiscard]] Original original_of(const Fetch& fetch, std::uint64_t file_size,
                                   std::string_view path);

/// Throws `unsupported` if the tensor has a block of a kind that only a later version decodes.
void require_decodable(const TensorInfo& tensor, const Encoding& encoding, std::string_view path);

}  // namespace headrace::tensors::hrz
