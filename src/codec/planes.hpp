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

/// The bits of `chosen` where `mask` is set, and those of `other` elsewhere.
constexpr unsigned blend_bits(unsigned mask, unsigned chosen, unsigned other) {
  return other ^ ((chosen ^ other) & mask);
}

/// Rotates the top 16 bits of four numbers, which are given as two planes, left by `Bits`. The lower
/// planes are left alone, so that they stay constant in a float that was widened from bfloat16.
template <unsigned Bits>
constexpr void rotate_planes(unsigned& low, unsigned& high) {
  constexpr unsigned up = Bits % 8;
  constexpr unsigned kept = (0xffU << up & 0xffU) * 0x01010101U;
  const unsigned first = Bits < 8 ? low : high;
  const unsigned second = Bits < 8 ? high : low;
  low = blend_bits(kept, first << up, second >> (8 - up));
  high = blend_bits(kept, second << up, first >> (8 - up));
}

/// Four numbers as a quad for each plane. Each round parts the even bytes from the odd ones.
template <typename Threads, unsigned Size>
constexpr Quads<Size> split_planes(Quads<Size> quads, bool is_rotated) {
  if constexpr (Size > 1) {
    for (unsigned round = 1; round < Size; round *= 2) {
      const Quads<Size> old = quads;
      for (unsigned i = 0; i < Size; i += 2) {
        quads.at[i / 2] = Threads::pick_bytes(old.at[i], old.at[i + 1], 0x6420);
        quads.at[(Size + i) / 2] = Threads::pick_bytes(old.at[i], old.at[i + 1], 0x7531);
      }
    }
    if (is_rotated) rotate_planes<1>(quads.at[Size - 2], quads.at[Size - 1]);
  }
  return quads;
}

/// The inverse of `split_planes`.
template <typename Threads, unsigned Size>
constexpr Quads<Size> join_planes(Quads<Size> quads, bool is_rotated) {
  if constexpr (Size > 1) {
    if (is_rotated) rotate_planes<15>(quads.at[Size - 2], quads.at[Size - 1]);
    for (unsigned round = 1; round < Size; round *= 2) {
      const Quads<Size> old = quads;
      for (unsigned i = 0; i < Size; i += 2) {
        quads.at[i] = Threads::pick_bytes(old.at[i / 2], old.at[(Size + i) / 2], 0x5140);
        quads.at[i + 1] = Threads::pick_bytes(old.at[i / 2], old.at[(Size + i) / 2], 0x7362);
      }
    }
  }
  return quads;
}

}  // namespace headrace::codec
