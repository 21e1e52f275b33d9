#pragma once

// What the weight codec's callers and its kernels agree on. NVRTC compiles this file too, so it
// includes no standard header. docs/reference/hrz.md specifies the stored bytes.
namespace headrace::codec {

/// The plain bytes of each block of a tensor but its last.
inline constexpr unsigned block_size = 256 * 1024;

/// A stored block starts at a multiple of this, in its file and in memory, and is padded to one
/// with zeros. On a GPU, the plain bytes are aligned to it too.
inline constexpr unsigned block_alignment = 16;

/// The memory that the encoder needs for a block. The result is never larger than the plain bytes.
inline constexpr unsigned encoding_room = 2 * block_size;

enum class BlockKind : unsigned char {
  raw = 0,   ///< The plain bytes themselves.
  rans = 1,  ///< Byte planes, each coded by interleaved rANS or left raw.
};

/// What a file's table says of a block, apart from its place.
struct BlockCode {
  unsigned stored_size = 0;  ///< Without the padding. From 1 to the size of the plain bytes.
  unsigned checksum = 0;     ///< The CRC-32C of the plain bytes.
  BlockKind kind = BlockKind::raw;
};

/// What the plain bytes are made of. It affects only how well they shrink.
struct NumberLayout {
  unsigned char size = 1;  ///< 1, 2, 4 or 8. It divides the size of the plain bytes.
  bool is_float = false;   ///< Whether the top bit is a sign, with an exponent below it.
};

enum class BlockFault : unsigned char { none, malformed, bad_checksum };

/// One block for the decoding kernel, which sets `fault` only if there is one.
struct BlockDecoding {
  unsigned long long stored;  ///< A GPU address, like the next.
  unsigned long long plain;
  BlockCode code;
  unsigned plain_size;
  BlockFault fault;
};

/// One block for the encoding kernel, which sets `code`. The plain bytes must not change meanwhile.
struct BlockEncoding {
  unsigned long long plain;   ///< A GPU address, like the next.
  unsigned long long stored;  ///< It has `encoding_room`, and gets the padded block at its start.
  BlockCode code;
  unsigned plain_size;
  NumberLayout numbers;
};

}  // namespace headrace::codec
