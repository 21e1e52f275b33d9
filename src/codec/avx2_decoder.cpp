#include "codec/avx2.hpp"

#if defined(__x86_64__)

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/crc.hpp"
#include "codec/avx2_table.hpp"
#include "codec/avx2_vectors.hpp"

namespace headrace::codec::avx2 {
namespace {

/// The states of 16 lanes, as their low and high words.
struct States {
  Vector low;
  Vector high;
};

HEADRACE_AVX2_INLINE Vector load_halves(const Byte* low, const Byte* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high),
                             reinterpret_cast<const __m128i*>(low));
}

/// For each set of eight lanes, as a mask, the byte shuffle that deals consecutive words to them.
/// 0x80 gives a zero.
alignas(Vector) constexpr auto dealing_shuffles = [] {
  std::array<std::array<Byte, 16>, 256> shuffles{};
  for (unsigned lanes = 0; lanes < shuffles.size(); ++lanes) {
    Byte next = 0;
    for (std::size_t byte = 0; byte < 16; ++byte) {
      shuffles[lanes][byte] = (lanes >> (byte / 2) & 1U) != 0 ? next++ : Byte{0x80};
    }
  }
  return shuffles;
}();

/// The states after their slots, before they are renormalised.
template <unsigned SlotBits>
HEADRACE_AVX2_INLINE States advance(States states, const Slots& slots) {
  const Vector quotient_low = _mm256_or_si256(_mm256_srli_epi16(states.low, SlotBits),
                                              _mm256_slli_epi16(states.high, word_bits - SlotBits));
  const Vector quotient_high = _mm256_srli_epi16(states.high, SlotBits);
  const Vector product_low = _mm256_mullo_epi16(slots.frequencies, quotient_low);
  const Vector product_high =
      _mm256_add_epi16(_mm256_mulhi_epu16(slots.frequencies, quotient_low),
                       _mm256_mullo_epi16(slots.frequencies, quotient_high));
  const Vector low = _mm256_add_epi16(product_low, slots.distances);
  const Vector no_carry = _mm256_cmpeq_epi16(low, _mm256_adds_epu16(product_low, slots.distances));
  const Vector high = _mm256_add_epi16(_mm256_add_epi16(product_high, repeat_word(1)), no_carry);
  return {low, high};
}

/// Shifts the next words into the states that are too small. It loads no more than 16 words.
HEADRACE_AVX2_INLINE States renormalise(States states, const Byte*& words) {
  const Vector low = states.low;
  const Vector high = states.high;
  const Vector wants =
      _mm256_cmpeq_epi16(_mm256_or_si256(high, _mm256_srli_epi16(low, 15)), _mm256_setzero_si256());
  const auto lanes = static_cast<unsigned>(
      _mm256_movemask_epi8(_mm256_packs_epi16(wants, _mm256_setzero_si256())));
  const Vector dealt = _mm256_shuffle_epi8(
      load_halves(words,
                  words + (sizeof(Word) * static_cast<unsigned>(std::popcount(lanes & 0xffU)))),
      load_halves(dealing_shuffles[lanes & 0xffU].data(), dealing_shuffles[lanes >> 16].data()));
  words += sizeof(Word) * static_cast<unsigned>(std::popcount(lanes));
  return {.low = _mm256_or_si256(_mm256_andnot_si256(wants, low), dealt),
          .high = _mm256_or_si256(_mm256_and_si256(wants, low), high)};
}

/// Puts the values of the four steps of 16 lanes in the order of their numbers.
HEADRACE_AVX2_INLINE void store_values(const Vectors<lane_numbers>& steps, Byte* to) {
  const Vector mask = repeat_word(0xff00);
  const Vector first =
      _mm256_or_si256(_mm256_srli_epi16(steps.at[0], 8), _mm256_and_si256(steps.at[1], mask));
  const Vector second =
      _mm256_or_si256(_mm256_srli_epi16(steps.at[2], 8), _mm256_and_si256(steps.at[3], mask));
  const Vector low = _mm256_unpacklo_epi16(first, second);
  const Vector high = _mm256_unpackhi_epi16(first, second);
  store_vector(to, _mm256_permute2x128_si256(low, high, 0x20));
  store_vector(to + sizeof(Vector), _mm256_permute2x128_si256(low, high, 0x31));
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

using Tables = std::array<Table, max_planes>;

/// How far the decoding of one segment has come.
class Cursor {
 public:
  HEADRACE_AVX2 explicit Cursor(const SegmentDecoding& segment) noexcept
      : words_{segment.stream},
        end_{segment.stream + (segment.stream_words * sizeof(Word))},
        raw_{segment.raw},
        plain_{segment.plain} {
    std::array<unsigned, lane_count> first;
    first.fill(min_state);
    if (segment.stream_words > 0) {
      std::memcpy(first.data(), words_, sizeof first);
      words_ += sizeof first;
    }
    for (std::size_t lane = 0; lane < lane_count; ++lane) {
      is_valid_ &= first[lane] >= min_state && first[lane] < state_limit;
      lows_[lane] = static_cast<Word>(first[lane]);
      highs_[lane] = static_cast<Word>(first[lane] >> word_bits);
    }
    for (std::size_t plane = 0; plane < max_planes; ++plane) {
      std::memset(rows_[plane].bytes, segment.header->arguments[plane], row_numbers);
    }
  }

  /// Makes sure that `max_row_words` can be loaded, so that the steps need no checks. The end of a
  /// stream moves to a padded copy for that. It returns false if the stream has been overrun.
  [[nodiscard]] bool start_plane() noexcept {
    if (end_ - words_ >= max_row_size) return true;
    if (words_ > end_) return false;
    if (!is_copied_) {
      const auto size = static_cast<std::size_t>(end_ - words_);
      std::memcpy(copy_.data(), words_, size);
      words_ = copy_.data();
      end_ = words_ + size;
      is_copied_ = true;
    }
    return true;
  }

  template <unsigned SlotBits>
  HEADRACE_AVX2_INLINE void decode_step(const Table& table, unsigned step) {
    auto* const lows = reinterpret_cast<Vector*>(lows_.data());
    auto* const highs = reinterpret_cast<Vector*>(highs_.data());
    Vectors<stream_vectors> indices;
    for (unsigned i = 0; i < stream_vectors; ++i) {
      indices.at[i] = _mm256_and_si256(lows[i], repeat_word((1U << SlotBits) - 1));
    }
    StreamSlots slots;
    table.find(indices, slots);
    std::array<States, stream_vectors> states;
    for (unsigned i = 0; i < stream_vectors; ++i) {
      values_[i].at[step] = slots[i].values;
      states[i] = advance<SlotBits>({lows[i], highs[i]}, slots[i]);
    }
    const Byte* words = words_;
    for (unsigned i = 0; i < stream_vectors; ++i) {
      const States next = renormalise(states[i], words);
      lows[i] = next.low;
      highs[i] = next.high;
    }
    words_ = words;
  }

  HEADRACE_AVX2_INLINE void finish_plane(unsigned plane) {
    for (std::size_t i = 0; i < stream_vectors; ++i) {
      store_values(values_[i], rows_[plane].bytes + (i * word_lanes * lane_numbers));
    }
  }

  /// Writes the plain bytes of a row whose coded planes have been decoded.
  template <unsigned Size>
  HEADRACE_AVX2_INLINE void finish_row(const Header& header) {
    std::array<const Byte*, Size> planes;
    for (unsigned plane = 0; plane < Size; ++plane) {
      const bool is_raw = has_plane(header.raw_planes(), plane);
      planes[plane] = is_raw ? raw_ : rows_[plane].bytes;
      raw_ += is_raw ? row_numbers : 0;
    }
    join_row<Size>(planes, header.is_rotated != 0, plain_);
    plain_ += std::size_t{row_numbers} * Size;
  }

  /// Adds some of the finished plain bytes to the checksum, if there are as many. That uses parts
  /// of the CPU that the steps leave idle.
  template <unsigned Bytes>
  HEADRACE_AVX2_INLINE void sum_some() {
    if (plain_ - summed_ < std::ptrdiff_t{Bytes}) return;
    std::uint64_t remainder = remainder_;
    for (std::size_t offset = 0; offset < Bytes; offset += sizeof remainder) {
      std::uint64_t word = 0;
      std::memcpy(&word, summed_ + offset, sizeof word);
      remainder = _mm_crc32_u64(remainder, word);
    }
    remainder_ = static_cast<std::uint32_t>(remainder);
    summed_ += Bytes;
  }

  /// Appends the segment to `sum`, and returns whether its stream was well formed.
  [[nodiscard]] bool finish(Summed& sum) const noexcept {
    using namespace base::crc;
    constexpr auto castagnoli = Polynomial::castagnoli;
    const auto rest = std::as_bytes(std::span<const Byte>{summed_, plain_});
    const auto size = static_cast<std::size_t>(plain_ - begin_);
    sum = {.size = sum.size + size,
           .remainder = base::crc::advance(castagnoli, sum.remainder, size) ^
                        base::crc::advance(castagnoli, remainder_, rest.size()) ^
                        remainder(castagnoli, rest)};
    return is_valid_ && words_ == end_ && std::ranges::count(lows_, min_state) == lane_count &&
           std::ranges::count(highs_, 0) == lane_count;
  }

 private:
  static constexpr std::ptrdiff_t max_row_size = max_row_words * sizeof(Word);

  std::array<PlaneRow, max_planes> rows_;
  std::array<Vectors<lane_numbers>, stream_vectors> values_;
  alignas(Vector) std::array<Word, lane_count> lows_;
  alignas(Vector) std::array<Word, lane_count> highs_;
  const Byte* words_;
  const Byte* end_;
  const Byte* raw_;
  Byte* plain_;
  const Byte* begin_ = plain_;
  const Byte* summed_ = plain_;
  std::uint32_t remainder_ = 0;
  bool is_valid_ = true;
  bool is_copied_ = false;
  std::array<Byte, 2 * max_row_size> copy_{};
};

/// Decodes the next rows of each segment. It returns false if a stream is overrun. A step is a long
/// chain of dependent instructions, so it takes two segments to keep the CPU busy.
template <unsigned Size, typename... Cursors>
HEADRACE_AVX2 bool decode_rows(Header header, const Tables& tables, unsigned rows,
                               Cursors&... cursors) noexcept {
  for (; rows > 0; --rows) {
    for (unsigned plane = Size; plane-- > 0;) {
      if (!has_plane(header.coded_planes, plane)) continue;
      if (!(cursors.start_plane() && ...)) return false;
#pragma GCC unroll 1
      for (unsigned step = 0; step < lane_numbers; ++step) {
        ((cursors.template decode_step<slot_bits_for(Size)>(tables[plane], step),
          cursors.template sum_some<lane_count * Size>()),
         ...);
      }
      (cursors.finish_plane(plane), ...);
    }
    (cursors.template finish_row<Size>(header), ...);
  }
  return true;
}

template <unsigned Size>
HEADRACE_AVX2 bool decode_in_pairs(const Byte* stored, Byte* plain, DecoderMemory& memory,
                                   Summed& sum) noexcept {
  const Layout& layout = memory.layout;
  const Header& header = layout.header;
  constexpr unsigned slot_count = 1U << slot_bits_for(Size);
  Tables tables;
  for (std::size_t plane = 0; plane < Size; ++plane) {
    if (!has_plane(header.coded_planes, static_cast<unsigned>(plane))) continue;
    tables[plane] = {memory.slots + (plane * slot_count), slot_count};
  }
  for (unsigned index = 0; index < layout.segments; index += 2) {
    Cursor first{segment_decoding(stored, plain, memory, index)};
    const unsigned rows = layout.segment(index).rows;
    if (index + 1 == layout.segments) {
      return decode_rows<Size>(header, tables, rows, first) && first.finish(sum);
    }
    Cursor second{segment_decoding(stored, plain, memory, index + 1)};
    const unsigned common_rows = layout.segment(index + 1).rows;
    const bool is_valid = decode_rows<Size>(header, tables, common_rows, first, second) &&
                          decode_rows<Size>(header, tables, rows - common_rows, first) &&
                          first.finish(sum) && second.finish(sum);
    if (!is_valid) return false;
  }
  return true;
}

}  // namespace

bool decode_segments(const Byte* stored, Byte* plain, DecoderMemory& memory, Summed& sum) noexcept {
  return with_number_size(memory.layout.header.number_size, [&](auto size) {
    return decode_in_pairs<decltype(size)::value>(stored, plain, memory, sum);
  });
}

}  // namespace headrace::codec::avx2

#endif
