#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstring>

#include "codec/layout.hpp"

// Only functions that are marked so may use AVX2, since the library runs on CPUs without it too.
#define HEADRACE_AVX2 __attribute__((target("avx2,popcnt")))
#define HEADRACE_AVX2_INLINE HEADRACE_AVX2 __attribute__((always_inline)) inline

// What the encoder and the decoder for AVX2 share.
namespace headrace::codec::avx2 {

using Vector = __m256i;

template <unsigned Count>
struct Vectors {
  Vector at[Count];
};

/// One plane of one row.
struct alignas(Vector) PlaneRow {
  Byte bytes[row_numbers];
};

HEADRACE_AVX2_INLINE Vector load_vector(const Byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const Vector*>(from));
}
HEADRACE_AVX2_INLINE void store_vector(Byte* to, Vector vector) {
  _mm256_storeu_si256(reinterpret_cast<Vector*>(to), vector);
}
HEADRACE_AVX2_INLINE Vector repeat(unsigned value) {
  return _mm256_set1_epi32(static_cast<int>(value));
}

/// The first four bytes of eight entries of a table, whose indices are `stride` apart. The gather
/// instruction is slower than this on AMD's CPUs, and on many of Intel's with current microcode.
template <typename Entry, typename Index>
HEADRACE_AVX2_INLINE Vector look_up(const Entry* table, const Index* indices, std::size_t stride) {
  Vectors<8> found;
#pragma GCC unroll 8
  for (std::size_t lane = 0; lane < 8; ++lane) {
    unsigned bits = 0;
    std::memcpy(&bits, table + indices[lane * stride], sizeof bits);
    found.at[lane] = repeat(bits);
  }
  const Vector low = _mm256_blend_epi32(_mm256_blend_epi32(found.at[0], found.at[1], 0x02),
                                        _mm256_blend_epi32(found.at[2], found.at[3], 0x08), 0x0c);
  const Vector high = _mm256_blend_epi32(_mm256_blend_epi32(found.at[4], found.at[5], 0x20),
                                         _mm256_blend_epi32(found.at[6], found.at[7], 0x80), 0xc0);
  return _mm256_blend_epi32(low, high, 0xf0);
}

/// `rotate_planes` for 32 numbers.
template <int Bits>
HEADRACE_AVX2_INLINE void rotate_vectors(Vector& low, Vector& high) {
  static_assert(Bits == 1 || Bits == 15);
  constexpr int up = Bits % 8;
  const Vector kept = _mm256_set1_epi8(static_cast<char>(0xff << up));
  const Vector first = Bits < 8 ? low : high;
  const Vector second = Bits < 8 ? high : low;
  low = _mm256_or_si256(_mm256_and_si256(kept, _mm256_slli_epi16(first, up)),
                        _mm256_andnot_si256(kept, _mm256_srli_epi16(second, 8 - up)));
  high = _mm256_or_si256(_mm256_and_si256(kept, _mm256_slli_epi16(second, up)),
                         _mm256_andnot_si256(kept, _mm256_srli_epi16(first, 8 - up)));
}

}  // namespace headrace::codec::avx2
