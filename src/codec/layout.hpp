#pragma once

#include "codec/block.hpp"

// The parts of an rANS block and their places, which docs/reference/hrz.md specifies under "Inside
// a block". NVRTC compiles this file too, so it includes no standard header.
namespace headrace::codec {

using Byte = unsigned char;
using Word = unsigned short;  ///< What a stream is made of.

inline constexpr unsigned max_planes = 8;
inline constexpr unsigned byte_values = 256;

/// A stream interleaves this many rANS states. Each has four consecutive numbers of every row.
inline constexpr unsigned lane_count = 32;
inline constexpr unsigned lane_numbers = 4;
inline constexpr unsigned row_numbers = lane_count * lane_numbers;

/// The plain bytes that one stream covers.
inline constexpr unsigned segment_size = 32 * 1024;
inline constexpr unsigned max_segments = block_size / segment_size;

/// A state is from `min_state` to below `state_limit`. Having 31 bits, it suits the signed
/// comparisons of AVX2 and a division by a reciprocal of 32 bits.
inline constexpr unsigned word_bits = 16;
inline constexpr unsigned min_state = 1U << 15;
inline constexpr unsigned state_limit = min_state << word_bits;
inline constexpr unsigned state_words = 2 * lane_count;  ///< A stream starts with its states.

inline constexpr unsigned table_entry_size = 3;

/// The slots of all tables of a block. At four bytes each, they fit a GPU's shared memory and a
/// CPU's first cache.
inline constexpr unsigned max_slots = 8192;

/// A table has 2 to the power of this many slots.
constexpr unsigned slot_bits_for(unsigned number_size) {
  return number_size == 8 ? 10 : number_size == 4 ? 11 : 12;
}

constexpr bool has_plane(unsigned planes, unsigned plane) { return (planes >> plane & 1U) != 0; }

/// The first bytes of a block, as they are stored.
struct alignas(4) Header {
  Byte number_size;
  Byte is_rotated;
  Byte constant_planes;  ///< A bit for each plane, like the next.
  Byte coded_planes;
  /// A constant plane's value, or the index of the last entry of a coded plane's table.
  Byte arguments[max_planes];
  Word stream_words[max_segments];

  [[nodiscard]] constexpr unsigned raw_planes() const {
    return ((1U << number_size) - 1) ^ constant_planes ^ coded_planes;
  }
  [[nodiscard]] constexpr unsigned table_entries(unsigned plane) const {
    return has_plane(coded_planes, plane) ? arguments[plane] + 1U : 0;
  }
};
static_assert(sizeof(Header) == 28);

/// The rows that share a stream, and the offsets of their bytes.
struct Segment {
  unsigned rows;
  unsigned plain;
  unsigned raw;
};

/// A header and what follows from it. Offsets count from the start of the stored block.
struct Layout {
  Header header;
  unsigned rows;
  unsigned segments;
  unsigned raw_row_size;
  unsigned tail_size;
  unsigned streams[max_segments];
  unsigned tables[max_planes];
  unsigned tail;

  /// Derives the other members from the header, whose number size must be valid.
  constexpr void arrange(unsigned plain_size) {
    const unsigned row_size = row_numbers * header.number_size;
    rows = plain_size / row_size;
    segments = ((rows * row_size) + segment_size - 1) / segment_size;
    tail_size = plain_size - (rows * row_size);
    raw_row_size = 0;
    for (unsigned left = header.raw_planes(); left != 0; left &= left - 1) {
      raw_row_size += row_numbers;
    }
    unsigned offset = unsigned{sizeof(Header)} + (rows * raw_row_size);
    for (unsigned index = 0; index < max_segments; ++index) {
      streams[index] = offset;
      offset += 2U * header.stream_words[index];
    }
    for (unsigned plane = 0; plane < max_planes; ++plane) {
      tables[plane] = offset;
      offset += table_entry_size * header.table_entries(plane);
    }
    tail = offset;
  }

  [[nodiscard]] constexpr unsigned stored_size() const { return tail + tail_size; }

  [[nodiscard]] constexpr Segment segment(unsigned index) const {
    const unsigned most = segment_size / row_numbers / header.number_size;
    const unsigned first = index * most;
    return {.rows = rows - first < most ? rows - first : most,
            .plain = index * segment_size,
            .raw = unsigned{sizeof(Header)} + (first * raw_row_size)};
  }
};

template <unsigned Size>
struct NumberSize {
  static constexpr unsigned value = Size;
};

/// Calls `work` with the size as a type, so that its loops over planes can be unrolled.
template <typename Work>
constexpr auto with_number_size(unsigned size, Work work) {
  if (size == 1) return work(NumberSize<1>{});
  if (size == 2) return work(NumberSize<2>{});
  if (size == 4) return work(NumberSize<4>{});
  return work(NumberSize<8>{});
}

}  // namespace headrace::codec
