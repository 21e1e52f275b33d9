#pragma once

#include "codec/layout.hpp"

// Numbers to byte planes and back, four numbers at a time. NVRTC compiles this file too, so it
// includes no standard header.
namespace headrace::codec {

/// Groups of four bytes, which a GPU loads and stores together.
template <unsigned Count>
struct alignas(Count < 4 ? 4 * Count : 16) Quads {
  unsigned at[Count];
};

/// The bits that are rotated in the quad with this index: the top 16 of each number. The lower
/// bytes are left alone, so that they stay constant in a float that was widened from bfloat16.
constexpr unsigned rotated_bits(unsigned number_size, bool is_rotated, unsigned index) {
  if (!is_rotated || (number_size == 8 && index % 2 == 0)) return 0;
  return number_size == 2 ? 0xffffffffU : 0xffff0000U;
}

/// Rotates those halves of `quad` that `bits` covers by one bit.
constexpr unsigned rotate_left(unsigned quad, unsigned bits) {
  return (quad & ~bits) | (quad << 1 & bits & 0xfffefffeU) | (quad >> 15 & bits & 0x00010001U);
}
constexpr unsigned rotate_right(unsigned quad, unsigned bits) {
  return (quad & ~bits) | (quad >> 1 & bits & 0x7fff7fffU) | (quad << 15 & bits & 0x80008000U);
}

/// Four numbers as a quad for each plane. Each round parts the even bytes from the odd ones.
template <typename Threads, unsigned Size>
constexpr Quads<Size> split_planes(Quads<Size> quads, bool is_rotated) {
  if constexpr (Size > 1) {
    for (unsigned i = 0; i < Size; ++i) {
      quads.at[i] = rotate_left(quads.at[i], rotated_bits(Size, is_rotated, i));
    }
    for (unsigned round = 1; round < Size; round *= 2) {
      const Quads<Size> old = quads;
      for (unsigned i = 0; i < Size; i += 2) {
        quads.at[i / 2] = Threads::pick_bytes(old.at[i], old.at[i + 1], 0x6420);
        quads.at[(Size + i) / 2] = Threads::pick_bytes(old.at[i], old.at[i + 1], 0x7531);
      }
    }
  }
  return quads;
}

/// The inverse of `split_planes`.
template <typename Threads, unsigned Size>
constexpr Quads<Size> join_planes(Quads<Size> quads, bool is_rotated) {
  if constexpr (Size > 1) {
    for (unsigned round = 1; round < Size; round *= 2) {
      const Quads<Size> old = quads;
      for (unsigned i = 0; i < Size; i += 2) {
        quads.at[i] = Threads::pick_bytes(old.at[i / 2], old.at[(Size + i) / 2], 0x5140);
        quads.at[i + 1] = Threads::pick_bytes(old.at[i / 2], old.at[(Size + i) / 2], 0x7362);
      }
    }
    for (unsigned i = 0; i < Size; ++i) {
      quads.at[i] = rotate_right(quads.at[i], rotated_bits(Size, is_rotated, i));
    }
  }
  return quads;
}

}  // namespace headrace::codec
