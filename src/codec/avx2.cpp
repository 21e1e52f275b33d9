#include "codec/avx2.hpp"

#if defined(__x86_64__)

#include <immintrin.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>

// Only functions that are marked so may use AVX2, since the library runs on CPUs without it too.
#define HEADRACE_AVX2 __attribute__((target("avx2,popcnt")))
#define HEADRACE_AVX2_INLINE HEADRACE_AVX2 __attribute__((always_inline)) inline

namespace headrace::codec {
namespace {

using Vector = __m256i;
constexpr unsigned vector_lanes = 8;
constexpr unsigned row_vectors = lane_count / vector_lanes;

template <unsigned Count>
struct Vectors {
  Vector at[Count];
};

/// One plane of one row.
struct alignas(Vector) PlaneRow {
  Byte bytes[row_numbers];
};

/// For each set of lanes, as a mask, the control of a byte shuffle. 0x80 gives a zero.
using Shuffles = std::array<std::array<Byte, sizeof(Vector)>, 1U << vector_lanes>;

/// These deal the first of eight words to the lanes of the set.
alignas(Vector) constexpr Shuffles dealing_shuffles = [] {
  Shuffles shuffles{};
  for (unsigned lanes = 0; lanes < shuffles.size(); ++lanes) {
    shuffles[lanes].fill(0x80);
    Byte next = 0;
    for (std::size_t lane = 0; lane < vector_lanes; ++lane) {
      if ((lanes >> lane & 1U) == 0) continue;
      shuffles[lanes][4 * lane] = next++;
      shuffles[lanes][(4 * lane) + 1] = next++;
    }
  }
  return shuffles;
}();

/// These collect the low words of the lanes of the set as the last of eight words. Each half of
/// the vector supplies those of its own lanes.
alignas(Vector) constexpr Shuffles collecting_shuffles = [] {
  Shuffles shuffles{};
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

HEADRACE_AVX2_INLINE Vector load_vector(const Byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const Vector*>(from));
}
HEADRACE_AVX2_INLINE void store_vector(Byte* to, Vector vector) {
  _mm256_storeu_si256(reinterpret_cast<Vector*>(to), vector);
}
HEADRACE_AVX2_INLINE Vector repeat(unsigned value) {
  return _mm256_set1_epi32(static_cast<int>(value));
}
HEADRACE_AVX2_INLINE unsigned lanes_of(Vector condition) {
  return static_cast<unsigned>(_mm256_movemask_ps(_mm256_castsi256_ps(condition)));
}

/// The first four bytes of eight entries of a table, whose indices are `stride` apart. The gather
/// instruction is slower than this on AMD's CPUs, and on many of Intel's with current microcode.
template <typename Entry, typename Index>
HEADRACE_AVX2_INLINE Vector look_up(const Entry* table, const Index* indices, std::size_t stride) {
  Vectors<vector_lanes> found;
#pragma GCC unroll 8
  for (std::size_t lane = 0; lane < vector_lanes; ++lane) {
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

/// `join_planes` for a whole row.
template <unsigned Size>
HEADRACE_AVX2_INLINE void join_row(const std::array<const Byte*, Size>& planes, bool is_rotated,
                                   Byte* plain) {
  for (std::size_t offset = 0; offset < row_numbers; offset += sizeof(Vector)) {
    Vectors<Size> bytes;
    for (unsigned i = 0; i < Size; ++i) bytes.at[i] = load_vector(planes[i] + offset);
    if constexpr (Size > 1) {
      if (is_rotated) rotate_vectors<15>(bytes.at[Size - 2], bytes.at[Size - 1]);
      for (unsigned round = 1; round < Size; round *= 2) {
        const Vectors<Size> old = bytes;
        for (unsigned i = 0; i < Size; i += 2) {
          const Vector low = _mm256_unpacklo_epi8(old.at[i / 2], old.at[(Size + i) / 2]);
          const Vector high = _mm256_unpackhi_epi8(old.at[i / 2], old.at[(Size + i) / 2]);
          bytes.at[i] = _mm256_permute2x128_si256(low, high, 0x20);
          bytes.at[i + 1] = _mm256_permute2x128_si256(low, high, 0x31);
        }
      }
    }
    for (unsigned i = 0; i < Size; ++i, plain += sizeof(Vector)) store_vector(plain, bytes.at[i]);
  }
}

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

/// Decodes one plane of one row, and returns the rest of the stream. It loads no more than
/// `max_row_words`.
template <unsigned SlotBits>
HEADRACE_AVX2_INLINE const Byte* decode_plane_row(const Slot* table, const Byte* stream,
                                                  Vectors<row_vectors>& states, PlaneRow& row) {
  Vectors<row_vectors> quads{};
  for (unsigned step = 0; step < lane_numbers; ++step) {
    alignas(Vector) std::array<unsigned, lane_count> indices;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < row_vectors; ++i) {
      store_vector(reinterpret_cast<Byte*>(&indices[i * vector_lanes]),
                   _mm256_and_si256(states.at[i], repeat((1U << SlotBits) - 1)));
    }
    // Without this, a compiler would extract the indices from the vectors, which is slower.
    asm("" : "+m"(indices));
#pragma GCC unroll 4
    for (std::size_t i = 0; i < row_vectors; ++i) {
      const Vector slot = look_up(table, &indices[i * vector_lanes], 1);
      quads.at[i] = _mm256_or_si256(_mm256_srli_epi32(quads.at[i], 8), _mm256_slli_epi32(slot, 24));
      const Vector distance = _mm256_and_si256(_mm256_srli_epi32(slot, Slot::distance_shift),
                                               repeat(Slot::distance_mask));
      const Vector state =
          _mm256_add_epi32(_mm256_mullo_epi32(_mm256_srli_epi32(slot, Slot::frequency_shift),
                                              _mm256_srli_epi32(states.at[i], SlotBits)),
                           distance);
      const Vector wants = _mm256_cmpgt_epi32(repeat(min_state), state);
      const unsigned lanes = lanes_of(wants);
      const Vector words =
          _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(stream)));
      stream += sizeof(Word) * static_cast<unsigned>(std::popcount(lanes));
      states.at[i] =
          _mm256_or_si256(_mm256_sllv_epi32(state, _mm256_and_si256(wants, repeat(word_bits))),
                          _mm256_shuffle_epi8(words, load_vector(dealing_shuffles[lanes].data())));
    }
  }
  for (std::size_t i = 0; i < row_vectors; ++i) {
    store_vector(row.bytes + (i * sizeof(Vector)), quads.at[i]);
  }
  return stream;
}

/// The rest of a stream. Near its end it moves to a padded copy, so that a row needs no checks.
class PaddedStream {
 public:
  PaddedStream(const Byte* begin, const Byte* end) noexcept : next{begin}, end_{end} {}

  /// Makes sure that `max_row_words` can be loaded, unless the stream has been overrun.
  [[nodiscard]] bool prepare_row() noexcept {
    if (end_ - next >= row_size) return true;
    if (next > end_) return false;
    if (!is_copied_) {
      const auto size = static_cast<std::size_t>(end_ - next);
      std::memcpy(copy_.data(), next, size);
      next = copy_.data();
      end_ = next + size;
      is_copied_ = true;
    }
    return true;
  }

  [[nodiscard]] bool is_at_end() const noexcept { return next == end_; }

  const Byte* next;

 private:
  static constexpr std::ptrdiff_t row_size = max_row_words * sizeof(Word);

  const Byte* end_;
  bool is_copied_ = false;
  std::array<Byte, 2 * row_size> copy_{};
};

/// Whether all states are from `lowest` to `highest`.
HEADRACE_AVX2_INLINE bool are_within(const Vectors<row_vectors>& states, unsigned lowest,
                                     unsigned highest) {
  unsigned outside = 0;
  for (const Vector& state : states.at) {
    outside |= lanes_of(_mm256_cmpgt_epi32(repeat(lowest), state));
    outside |= lanes_of(_mm256_cmpgt_epi32(state, repeat(highest)));
  }
  return outside == 0;
}

template <unsigned Size>
HEADRACE_AVX2 bool decode_with_avx2(const SegmentDecoding& segment) noexcept {
  constexpr unsigned slot_bits = slot_bits_for(Size);
  const Header header = *segment.header;
  const bool has_stream = segment.stream_words > 0;
  Vectors<row_vectors> states;
  for (std::size_t i = 0; i < row_vectors; ++i) {
    states.at[i] =
        has_stream ? load_vector(segment.stream + (i * sizeof(Vector))) : repeat(min_state);
  }
  if (!are_within(states, min_state, state_limit - 1)) return false;
  PaddedStream stream{segment.stream + (has_stream ? sizeof states : 0),
                      segment.stream + (segment.stream_words * sizeof(Word))};

  std::array<PlaneRow, Size> rows;
  for (unsigned i = 0; i < Size; ++i) std::memset(rows[i].bytes, header.arguments[i], row_numbers);
  const Byte* raw = segment.raw;
  for (std::size_t row = 0; row < segment.rows; ++row) {
    for (unsigned plane = Size; plane-- > 0;) {
      if (!has_plane(header.coded_planes, plane)) continue;
      if (!stream.prepare_row()) return false;
      stream.next = decode_plane_row<slot_bits>(segment.slots + (plane << slot_bits), stream.next,
                                                states, rows[plane]);
    }
    std::array<const Byte*, Size> planes;
    for (unsigned plane = 0; plane < Size; ++plane) {
      const bool is_raw = has_plane(header.raw_planes(), plane);
      planes[plane] = is_raw ? raw : rows[plane].bytes;
      raw += is_raw ? row_numbers : 0;
    }
    join_row<Size>(planes, header.is_rotated != 0, segment.plain + (row * row_numbers * Size));
  }
  return stream.is_at_end() && are_within(states, min_state, min_state);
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
      const unsigned lanes = lanes_of(fits) ^ 0xffU;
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

bool Avx2SegmentDecoder::run(const SegmentDecoding& segment) noexcept {
  return with_number_size(segment.header->number_size, [&](auto size) {
    return decode_with_avx2<decltype(size)::value>(segment);
  });
}

unsigned Avx2SegmentEncoder::run(const SegmentEncoding& segment) noexcept {
  return with_number_size(segment.header->number_size, [&](auto size) {
    return encode_with_avx2<decltype(size)::value>(segment);
  });
}

}  // namespace headrace::codec

#endif
