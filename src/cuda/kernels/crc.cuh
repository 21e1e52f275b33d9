#pragma once

#include "base/crc_polynomial.hpp"
#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

namespace crc = base::crc;

/// The aligned word at `address`, with zeros for its bytes before `begin`.
__device__ inline uint4 load_clipped(long long address, long long begin) {
  unsigned parts[4] = {};
  if (address + crc_word_size > begin) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (address + i < begin) continue;
      parts[i / 4] |= unsigned{*reinterpret_cast<const unsigned char*>(address + i)} << (i % 4 * 8);
    }
  }
  return make_uint4(parts[0], parts[1], parts[2], parts[3]);
}

/// For each thread, the factor that advances its last four bytes to the end of a round.
template <crc::Polynomial Modulus>
struct EndFactors {
  unsigned values[crc_threads] = {};

  constexpr EndFactors() {
    constexpr unsigned past_word = crc::factor_for(Modulus, crc_word_size);
    unsigned factor = crc::factor_for(Modulus, 4);
    for (unsigned i = crc_threads; i-- > 0; factor = crc::multiply(Modulus, factor, past_word)) {
      values[i] = factor;
    }
  }
};

__device__ constexpr EndFactors<crc::Polynomial::castagnoli> castagnoli_factors{};
__device__ constexpr EndFactors<crc::Polynomial::zip> zip_factors{};

/// A thread block's remainder of words that come in rounds of one for each thread.
///
/// The threads read consecutive words, so each sees every 256th. It treats the bytes between as
/// zeros, and skips them with four table look-ups.
template <crc::Polynomial Modulus>
class CrcRounds {
 public:
  /// All threads construct it together. Each may bring a word of a round that it leaves out.
  __device__ explicit CrcRounds(uint4 first = make_uint4(0, 0, 0, 0)) : state_{first} {
    constexpr unsigned past_round = crc::factor_for(Modulus, crc_round_size);
    for (int byte = 0; byte < 4; ++byte) {
      shared().table[byte][threadIdx.x] =
          crc::multiply(Modulus, threadIdx.x << (8 * byte), past_round);
    }
    if (threadIdx.x == 0) shared().total = 0;
    __syncthreads();
  }

  __device__ void add(uint4 word) {
    state_ = make_uint4(skip(state_.x) ^ word.x, skip(state_.y) ^ word.y, skip(state_.z) ^ word.z,
                        skip(state_.w) ^ word.w);
  }

  /// All threads call this together, after the last round.
  __device__ unsigned finish(const EndFactors<Modulus>& end_factors) {
    constexpr unsigned past_part = crc::factor_for(Modulus, 4);
    unsigned sum = state_.x;
#pragma unroll 1
    for (int part = 1; part < 4; ++part) {
      sum = crc::multiply(Modulus, sum, past_part) ^ state_.y;
      state_ = make_uint4(0, state_.z, state_.w, 0);
    }
    sum = crc::multiply(Modulus, sum, end_factors.values[threadIdx.x]);
    for (int distance = 16; distance > 0; distance /= 2) sum ^= __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 == 0) atomicXor(&shared().total, sum);
    __syncthreads();
    return shared().total;
  }

 private:
  struct Shared {
    unsigned table[4][256];
    unsigned total;
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ static unsigned skip(unsigned state) {
    const auto& table = shared().table;
    return table[0][state & 0xff] ^ table[1][(state >> 8) & 0xff] ^ table[2][(state >> 16) & 0xff] ^
           table[3][state >> 24];
  }

  uint4 state_;
};

/// The remainder of the bytes from `begin` to `end`, which is aligned to a word unless there are
/// none. The first round is padded with leading zeros, which change no remainder.
template <crc::Polynomial Modulus>
__device__ unsigned remainder_of_words(long long begin, long long end,
                                       const EndFactors<Modulus>& end_factors) {
  unsigned rounds = (end - begin + crc_round_size - 1) / crc_round_size;
  long long address = end - 1LL * rounds * crc_round_size + threadIdx.x * crc_word_size;
  uint4 first = make_uint4(0, 0, 0, 0);
  for (; rounds > 0 && address < begin; --rounds, address += crc_round_size) {
    first = load_clipped(address, begin);
  }
  CrcRounds<Modulus> remainder{first};
#pragma unroll 4
  for (; rounds > 0; --rounds, address += crc_round_size) {
    remainder.add(*reinterpret_cast<const uint4*>(address));
  }
  return remainder.finish(end_factors);
}

/// The remainder once the few bytes from `begin` to `end` follow.
__device__ inline unsigned append_bytes(crc::Polynomial modulus, unsigned remainder, Address begin,
                                        Address end) {
#pragma unroll 1
  for (Address at = begin; at < end; ++at) {
    remainder ^= *reinterpret_cast<const unsigned char*>(at);
    for (int bit = 0; bit < 8; ++bit) remainder = crc::times_x(modulus, remainder);
  }
  return remainder;
}

/// Stores each tile's remainder in the tile.
extern "C" __global__ __launch_bounds__(crc_threads) void headrace_crc(
    const CrcParameters parameters) {
  // The tiles are in host memory, so one thread fetches for all.
  __shared__ CrcTile shared;
  CrcTile& tile = reinterpret_cast<CrcTile*>(parameters.tiles)[blockIdx.x];
  if (threadIdx.x == 0) shared = tile;
  __syncthreads();

  const Address begin = shared.begin;
  const Address end = begin + shared.length;
  const Address tail = max(begin, end - end % crc_word_size);
  const unsigned state = parameters.polynomial == crc::Polynomial::zip
                             ? remainder_of_words(begin, tail, zip_factors)
                             : remainder_of_words(begin, tail, castagnoli_factors);
  if (threadIdx.x == 0) tile.remainder = append_bytes(parameters.polynomial, state, tail, end);
}

}  // namespace headrace::cuda
