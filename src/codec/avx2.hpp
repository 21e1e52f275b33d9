#pragma once

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"

// The work on a segment with AVX2: the 32 lanes are four vectors. Only x86-64 has the definitions,
// and only a CPU with AVX2 may call them.
namespace headrace::codec {

struct Avx2SegmentDecoder {
  /// Gives what `SegmentDecoder::run` gives.
  [[nodiscard]] static bool run(const SegmentDecoding& segment) noexcept;
};

struct Avx2SegmentEncoder {
  /// Gives what `SegmentEncoder::run` gives.
  [[nodiscard]] static unsigned run(const SegmentEncoding& segment) noexcept;
};

}  // namespace headrace::codec
