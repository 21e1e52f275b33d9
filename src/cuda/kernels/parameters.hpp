#pragma once

#include "base/crc_polynomial.hpp"
#include "cuda/kernels/number.hpp"

// What the host and the built-in kernels agree on. NVRTC compiles this file too, so it includes no
// standard header.
namespace headrace::cuda {

using Address = unsigned long long;

inline constexpr unsigned crc_threads = 256;
inline constexpr unsigned crc_word_size = 16;
inline constexpr unsigned crc_round_size = crc_threads * crc_word_size;

/// One block's work, and the place for its result.
struct CrcTile {
  Address begin;
  unsigned length;
  unsigned remainder;
};

struct CrcParameters {
  Address tiles;
  base::crc::Polynomial polynomial;
};

inline constexpr unsigned repack_threads = 128;

/// Rows that lie back to back in the packed buffer and `stride` apart in memory. One block's work.
/// It has no padding, which shared memory would leave out and a wide load would still touch.
struct RowGroup {
  Address memory;
  Address stride;
  Address packed_offset;
  unsigned length;
  unsigned count;
};

struct RepackParameters {
  Address groups;
  Address packed;
  bool is_unpacking;
};

inline constexpr unsigned convert_threads = 256;

/// Where the numbers of an array go if they are not to stay in order. Their index is split into
/// one for each axis, the first of which runs fastest. With no axes, they stay in order.
struct Order {
  struct Axis {
    unsigned long long size;
    long long stride;  ///< In numbers.
  };

  unsigned rank = 0;
  Axis axes[64] = {};  // NOLINT(*-c-arrays): no axis has size 1, so more would overflow an index.

  /// How many numbers from the place of the first this one goes.
  [[nodiscard]] constexpr long long place_of(unsigned long long index) const {
    if (rank == 0) return static_cast<long long>(index);
    long long place = 0;
    for (unsigned axis = 0; axis < rank; index /= axes[axis++].size) {
      place += static_cast<long long>(index % axes[axis].size) * axes[axis].stride;
    }
    return place;
  }
};

/// Consecutive stored numbers of one array. One block's work.
struct NumberRun {
  Address stored;
  Address origin;  ///< Where the array's first stored number goes.
  unsigned long long first_index;
  unsigned count;
  Conversion conversion;
};

struct ConvertParameters {
  Address runs;
  /// A `bool` for each run, which is set if one of its numbers overflows. 0 turns the check off.
  Address overflows;
  Order order;
};

inline constexpr unsigned codec_threads = 256;

struct DecodeParameters {
  Address blocks;  ///< A `codec::BlockDecoding` for each thread block.
  bool verifies;
};

struct EncodeParameters {
  Address blocks;  ///< A `codec::BlockEncoding` for each thread block.
};

}  // namespace headrace::cuda
