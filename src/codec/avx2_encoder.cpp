#include "codec/avx2.hpp"

#if defined(__x86_64__)

#include <array>
#include <bit>
#include <cstddef>

#include "codec/avx2_vectors.hpp"

namespace headrace::codec::avx2 {
namespace {

// The 32 states of a stream are four vectors.
constexpr unsigned vector_lanes = 8;
constexpr unsigned row_vectors = lane_count / vector_lanes;

/// For each set of lanes, as a mask, the byte shuffle that collects their low words as the last of
/// eight words. Each half of the vector supplies those of its own lanes, and 0x80 gives a zero.
alignas(Vector) constexpr auto collecting_shuffles = [] {
  std::array<std::array<Byte, sizeof(Vector)>, 1U << vector_lanes> shuffles{};
  for (unsigned lanes = 0; lanes < shuffles.size(); ++lanes) {
    shuffles[lanes].fill(0x80);
    std::size_t next = 16;
    for (std::size_t lane = vector_lanes; lane-- > 0;) {
      if ((lanes >> lane & 1U) == 0) continue;
      shuffles[lanes][(lane / 4 * 16) + --next] = static_cast<Byte>((lane % 4 * 4) + 1);
      shuffles[lanes][(lane / 4 * 16) + --next] = static_cast<Byte>(lane % 4 * 4);
    }
  }
  return shuffles;
}();

/// `split_planes` for a whole row.
template <unsigned Size>
HEADRACE_AVX2_INLINE void split_row(const Byte* plain, bool is_rotated,
                                    const std::array<Byte*, Size>& planes) {
  for (std::size_t offset = 0; offset < row_numbers; offset += sizeof(Vector)) {
    Vectors<Size> bytes;
    for (unsigned i = 0; i < Size; ++i, plain += sizeof(Vector)) bytes.at[i] = load_vector(plain);
    if constexpr (Size > 1) {
      const Vector low_bytes = _mm256_set1_epi16(0xff);
      for (unsigned round = 1; round < Size; round *= 2) {
        const Vectors<Size> old = bytes;
        for (unsigned i = 0; i < Size; i += 2) {
          const Vector even = _mm256_packus_epi16(_mm256_and_si256(old.at[i], low_bytes),
                                                  _mm256_and_si256(old.at[i + 1], low_bytes));
          const Vector odd = _mm256_packus_epi16(_mm256_srli_epi16(old.at[i], 8),
                                                 _mm256_srli_epi16(old.at[i + 1], 8));
          bytes.at[i / 2] = _mm256_permute4x64_epi64(even, 0xd8);
          bytes.at[(Size + i) / 2] = _mm256_permute4x64_epi64(odd, 0xd8);
        }
      }
      if (is_rotated) rotate_vectors<1>(bytes.at[Size - 2], bytes.at[Size - 1]);
    }
    for (unsigned i = 0; i < Size; ++i) store_vector(planes[i] + offset, bytes.at[i]);
  }
}

/// Encodes one plane of one row, and returns the new start of the stream. It may overwrite eight
/// words before that, where the states will be.
template <unsigned SlotBits>
HEADRACE_AVX2_INLINE Byte* encode_plane_row(const Symbol* symbols, const PlaneRow& row,
                                            Vectors<row_vectors>& states, Byte* stream) {
  for (unsigned step = lane_numbers; step-- > 0;) {
#pragma GCC unroll 4
    for (unsigned done = 0; done < row_vectors; ++done) {
      const std::size_t i = row_vectors - 1 - done;
      const Vector symbol = look_up(symbols, row.bytes + (i * sizeof(Vector)) + step, lane_numbers);
      const Vector start = _mm256_and_si256(symbol, repeat(0xffff));
      const Vector frequency = _mm256_srli_epi32(symbol, 16);
      const Vector fits =
          _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32(states.at[i], 31 - SlotBits));
      const auto lanes =
          static_cast<unsigned>(_mm256_movemask_ps(_mm256_castsi256_ps(fits)) ^ 0xff);
      const Vector words =
          _mm256_shuffle_epi8(states.at[i], load_vector(collecting_shuffles[lanes].data()));
      _mm_storeu_si128(
          reinterpret_cast<__m128i*>(stream - sizeof(__m128i)),
          _mm_or_si128(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
      stream -= sizeof(Word) * static_cast<unsigned>(std::popcount(lanes));
      const Vector state =
          _mm256_srlv_epi32(states.at[i], _mm256_andnot_si256(fits, repeat(word_bits)));

      // The quotient is below 2^21, so floats miss it by less than a half, in any rounding mode.
      // This estimate is therefore the quotient or one more, which a negative remainder shows.
      const __m256 ratio = _mm256_div_ps(_mm256_cvtepi32_ps(state), _mm256_cvtepi32_ps(frequency));
      const Vector estimate = _mm256_cvttps_epi32(_mm256_add_ps(ratio, _mm256_set1_ps(0.5F)));
      const Vector remainder = _mm256_sub_epi32(state, _mm256_mullo_epi32(estimate, frequency));
      const Vector excess = _mm256_and_si256(_mm256_srai_epi32(remainder, 31),
                                             _mm256_sub_epi32(repeat(1U << SlotBits), frequency));
      const Vector base = _mm256_add_epi32(_mm256_slli_epi32(estimate, SlotBits), start);
      states.at[i] = _mm256_sub_epi32(_mm256_add_epi32(base, remainder), excess);
    }
  }
  return stream;
}

template <unsigned Size>
HEADRACE_AVX2 unsigned encode_with_avx2(const SegmentEncoding& segment) noexcept {
  const Header header = *segment.header;
  Vectors<row_vectors> states;
  for (Vector& state : states.at) state = repeat(min_state);
  std::array<PlaneRow, Size> rows;
  Byte* stream = segment.stream_end;
  Byte* raw = segment.raw_end;
  for (std::size_t done = 1; done <= segment.rows; ++done) {
    std::array<Byte*, Size> planes;
    for (unsigned plane = Size; plane-- > 0;) {
      const bool is_raw = has_plane(header.raw_planes(), plane);
      raw -= is_raw ? row_numbers : 0;
      planes[plane] = is_raw ? raw : rows[plane].bytes;
    }
    split_row<Size>(segment.plain_end - (done * row_numbers * Size), header.is_rotated != 0,
                    planes);
    for (unsigned plane = 0; plane < Size; ++plane) {
      if (!has_plane(header.coded_planes, plane)) continue;
      stream = encode_plane_row<slot_bits_for(Size)>(segment.symbols + (plane * byte_values),
                                                     rows[plane], states, stream);
    }
  }
  if (header.coded_planes == 0) return 0;
  for (std::size_t i = row_vectors; i-- > 0;) store_vector(stream -= sizeof(Vector), states.at[i]);
  return static_cast<unsigned>(segment.stream_end - stream) / unsigned{sizeof(Word)};
}

}  // namespace

unsigned encode_segment(const SegmentEncoding& segment) noexcept {
  return with_number_size(segment.header->number_size, [&](auto size) {
    return encode_with_avx2<decltype(size)::value>(segment);
  });
}

}  // namespace headrace::codec::avx2

#endif
