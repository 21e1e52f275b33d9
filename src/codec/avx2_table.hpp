#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>

#include "codec/avx2_vectors.hpp"
#include "codec/decoder.hpp"

// How the decoder for AVX2 finds the slots of many lanes at once.
namespace headrace::codec::avx2 {

/// A vector holds a word for each of 16 lanes.
inline constexpr unsigned word_lanes = 16;
inline constexpr unsigned stream_vectors = lane_count / word_lanes;

/// The slots of 16 lanes. The low bytes of `values` have no meaning.
struct Slots {
  Vector values;
  Vector distances;
  Vector frequencies;
};
using StreamSlots = std::array<Slots, stream_vectors>;

HEADRACE_AVX2_INLINE Vector repeat_word(unsigned value) {
  return _mm256_set1_epi16(static_cast<short>(value));
}

/// A coded plane's table. A few values make up nearly all exponents of weights, and searching for
/// them within registers is faster than loading each lane's slot.
class Table {
 public:
  Table() = default;

  HEADRACE_AVX2 Table(const Slot* slots, unsigned slot_count) noexcept : slots_{slots} {
    // Each entry is its frequency above its start, so that they sort by either.
    std::array<unsigned, byte_values> entries{};
    std::size_t count = 0;
    for (unsigned start = 0; start < slot_count && count < entries.size();
         start += slots[start].frequency()) {
      entries[count++] = slots[start].frequency() << word_bits | start;
    }
    const std::size_t common = std::min(count, common_count);
    unsigned* const first = entries.data();
    std::partial_sort(first, first + common, first + count, std::greater{});
    std::ranges::sort(first, first + common, {}, [](unsigned entry) { return entry & 0xffffU; });

    unsigned covered = 0;
    for (std::size_t i = 0; i < common_count; ++i) {
      const unsigned entry = i < common ? entries[i] : slot_count;
      starts_[i % 2][i / 2] = static_cast<Word>(entry);
      frequencies_[i % 2][i / 2] = static_cast<Word>(entry >> word_bits);
      values_[i] = static_cast<Byte>(slots[entry % slot_count].bits);
      covered += entry >> word_bits;
    }
    middle_start_ = repeat_word(starts_[0][common_count / 4]);
    // With more misses than this, mispredicted branches would cost more than the search saves.
    is_searched_ = slot_count - covered <= slot_count / 64;
  }

  HEADRACE_AVX2_INLINE void find(const Vectors<stream_vectors>& indices, StreamSlots& found) const {
    if (is_searched_ && search(indices, found)) [[likely]]
      return;
    for (unsigned i = 0; i < stream_vectors; ++i) found[i] = load(indices.at[i]);
  }

 private:
  static constexpr std::size_t common_count = 16;

  /// Some of the 16 bytes at `table`, by their indices.
  HEADRACE_AVX2_INLINE static Vector pick(const void* table, Vector picks) {
    const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(table));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), picks);
  }

  /// A binary search for the last common entry that starts at or before each index. A shuffle picks
  /// among eight words, so it first finds a pair of entries, and then one of the two. It returns
  /// whether those entries own all indices.
  [[nodiscard]] HEADRACE_AVX2_INLINE bool search(const Vectors<stream_vectors>& indices,
                                                 StreamSlots& found) const {
    // A pair is known by the indices of its word's two bytes.
    Vectors<stream_vectors> pairs;
    for (unsigned i = 0; i < stream_vectors; ++i) {
      const Vector is_before = _mm256_cmpgt_epi16(middle_start_, indices.at[i]);
      pairs.at[i] = _mm256_blendv_epi8(repeat_word(0x0908), repeat_word(0x0100), is_before);
    }
    for (unsigned stride = 2; stride > 0; stride /= 2) {
      for (unsigned i = 0; i < stream_vectors; ++i) {
        const Vector starts = pick(&starts_[0][stride], pairs.at[i]);
        const Vector is_before = _mm256_cmpgt_epi16(starts, indices.at[i]);
        const Vector move = _mm256_andnot_si256(is_before, repeat_word(0x0202 * stride));
        pairs.at[i] = _mm256_or_si256(pairs.at[i], move);
      }
    }
    Vectors<stream_vectors> rooms;
    for (unsigned i = 0; i < stream_vectors; ++i) {
      const Vector pair = pairs.at[i];
      const Vector second = pick(starts_[1].data(), pair);
      const Vector is_first = _mm256_cmpgt_epi16(second, indices.at[i]);
      const Vector start = _mm256_blendv_epi8(second, pick(starts_[0].data(), pair), is_first);
      found[i] = {.values = pick(values_.data(), _mm256_add_epi8(pair, is_first)),
                  .distances = _mm256_sub_epi16(indices.at[i], start),
                  .frequencies = _mm256_blendv_epi8(pick(frequencies_[1].data(), pair),
                                                    pick(frequencies_[0].data(), pair), is_first)};
      rooms.at[i] = _mm256_subs_epu16(found[i].frequencies, found[i].distances);
    }
    const Vector least_room = _mm256_min_epu16(rooms.at[0], rooms.at[1]);
    return _mm256_movemask_epi8(_mm256_cmpeq_epi16(least_room, _mm256_setzero_si256())) == 0;
  }

  [[nodiscard]] HEADRACE_AVX2_INLINE Slots load(Vector indices) const {
    alignas(Vector) std::array<Word, word_lanes> stored;
    store_vector(reinterpret_cast<Byte*>(stored.data()), indices);
    // Without this, a compiler would extract the indices from the vector, which is slower.
    asm("" : "+m"(stored));
    const Vector even = look_up(slots_, stored.data(), 2);
    const Vector odd = look_up(slots_, stored.data() + 1, 2);
    const Vector low = _mm256_blend_epi16(even, _mm256_slli_epi32(odd, word_bits), 0xaa);
    const Vector high = _mm256_blend_epi16(_mm256_srli_epi32(even, word_bits), odd, 0xaa);
    const Vector middle =
        _mm256_or_si256(_mm256_srli_epi16(low, Slot::distance_shift),
                        _mm256_slli_epi16(high, word_bits - Slot::distance_shift));
    return {.values = _mm256_slli_epi16(low, 8),
            .distances = _mm256_and_si256(middle, repeat_word(Slot::distance_mask)),
            .frequencies = _mm256_srli_epi16(high, Slot::frequency_shift - word_bits)};
  }

  Vector middle_start_{};
  const Slot* slots_ = nullptr;
  bool is_searched_ = false;
  // The commonest entries, in the order of their starts: the first and the second of each pair.
  std::array<std::array<Word, common_count>, 2> starts_{};  ///< The second halves are padding.
  std::array<std::array<Word, common_count / 2>, 2> frequencies_{};
  std::array<Byte, common_count> values_{};
};

}  // namespace headrace::codec::avx2
