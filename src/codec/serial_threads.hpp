#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "codec/layout.hpp"

namespace headrace::codec {

/// The encoder and the decoder are written once, for a group of threads that works on one block:
/// a warp of 32 lanes for each segment. On a GPU that group is `cuda::BlockThreads`. Here, one host
/// thread plays each of them in turn. Code outside the loops below is run by every thread alike.
struct SerialThreads {
  /// A variable of which each lane has its own.
  template <typename T>
  using PerLane = std::array<T, lane_count>;

  // All threads call these together. What `work` writes is visible to all of them afterwards.

  template <typename Work>
  static void once(Work work) {
    work();
  }

  /// The threads share the indices.
  template <typename Work>
  static void for_each(unsigned count, Work work) {
    for (unsigned index = 0; index < count; ++index) work(index);
  }

  /// Like `for_each`. It returns whether every call returned true.
  template <typename Work>
  static bool all_of(unsigned count, Work work) {
    bool holds = true;
    for (unsigned index = 0; index < count; ++index) holds &= work(index);
    return holds;
  }

  /// The warps share the indices: all lanes of one call `work` together.
  template <typename Work>
  static void for_each_by_warp(unsigned count, Work work) {
    for_each(count, work);
  }

  template <typename Work>
  static bool all_of_by_warp(unsigned count, Work work) {
    return all_of(count, work);
  }

  /// The ranges do not overlap.
  static void copy(Byte* to, const Byte* from, unsigned size) { std::memcpy(to, from, size); }

  // All lanes of a warp call these together.

  template <typename Work>
  static void each_lane(Work work) {
    for_each(lane_count, work);
  }

  /// The lanes share the indices.
  template <typename Work>
  static void for_each_in_warp(unsigned count, Work work) {
    for_each(count, work);
  }

  /// What each lane wrote before this is visible to the others after it.
  static void sync_lanes() {}

  /// Within `each_lane`: the lanes that want a number get the next ones, the lowest lane first.
  static unsigned take_number(unsigned& next, bool wants) {
    const unsigned own = next;
    next += wants ? 1 : 0;
    return own;
  }

  // Any thread may call these.

  /// A plain loop that is not unrolled on a GPU, to keep the kernels small.
  template <typename Work>
  static void loop(unsigned begin, unsigned end, Work work) {
    for (unsigned index = begin; index < end; ++index) work(index);
  }

  static void add_atomically(unsigned& sum, unsigned value) { sum += value; }

  /// On a GPU, the address must be aligned for the type.
  template <typename T>
  static T load(const Byte* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  template <typename T>
  static void store(Byte* to, const T& value) {
    std::memcpy(to, &value, sizeof value);
  }

  /// Each hexadecimal digit of `picks` names one of the eight bytes of `low` and `high`.
  static unsigned pick_bytes(unsigned low, unsigned high, unsigned picks) {
    const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
    unsigned picked = 0;
    for (unsigned i = 0; i < 4; ++i, picks >>= 4) {
      picked |= static_cast<unsigned>(bytes >> (8 * (picks & 7U)) & 0xffU) << (8 * i);
    }
    return picked;
  }

  static unsigned byte_of(unsigned quad, unsigned index) { return quad >> (8 * index) & 0xffU; }

  /// The index of the highest bit that is set. There must be one.
  static unsigned top_bit(unsigned bits) {
    return 31 - static_cast<unsigned>(std::countl_zero(bits));
  }
};

}  // namespace headrace::codec
