#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"

// Faster equals of `codec::SegmentDecoder` and `codec::SegmentEncoder`. Only x86-64 has the
// definitions, and only a CPU with AVX2 may call them.
namespace headrace::codec::avx2 {

/// The first plain bytes of a block, and their remainder for CRC-32C.
struct Summed {
  std::size_t size = 0;
  std::uint32_t remainder = 0;
};

/// It also appends the segments' plain bytes to `sum`, which costs it almost nothing.
[[nodiscard]] bool decode_segments(const Byte* stored, Byte* plain, DecoderMemory& memory,
                                   Summed& sum) noexcept;

[[nodiscard]] unsigned encode_segment(const SegmentEncoding& segment) noexcept;

}  // namespace headrace::codec::avx2
