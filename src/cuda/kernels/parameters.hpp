#pragma once

// What the host and the built-in kernels agree on. NVRTC compiles this file too, so it includes
// nothing.
namespace headrace::cuda {

using Address = unsigned long long;

inline constexpr unsigned crc32c_threads = 256;
inline constexpr unsigned crc32c_word_size = 16;
inline constexpr unsigned crc32c_round_size = crc32c_threads * crc32c_word_size;

/// The memory is cut into a tail, which follows its last aligned word, and tiles of equal size,
/// counted back from there. The first tile is padded with leading zeros, which change no remainder.
/// Block i stores the remainder of tile i at `results[i]`; the tail's follows the last of them.
struct Crc32cParameters {
  Address begin;
  Address tail;
  Address end;
  Address results;
  unsigned rounds_per_tile;
};

inline constexpr unsigned repack_threads = 128;

/// Rows that lie back to back in the packed buffer and `stride` apart in memory. One block's work.
struct RowGroup {
  Address memory;
  Address stride;
  unsigned packed_offset;
  unsigned length;
  unsigned count;
};

struct RepackParameters {
  Address groups;
  Address packed;
  bool is_unpacking;
};

}  // namespace headrace::cuda
