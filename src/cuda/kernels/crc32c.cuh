#pragma once

#include "base/crc32c_polynomial.hpp"
#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

namespace crc = base::crc32c;

/// The aligned word at `address`, with zeros for its bytes before `begin`.
__device__ inline uint4 load_clipped(long long address, long long begin) {
  unsigned parts[4] = {};
  if (address + crc32c_word_size > begin) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (address + i < begin) continue;
      parts[i / 4] |= unsigned{*reinterpret_cast<const unsigned char*>(address + i)} << (i % 4 * 8);
    }
  }
  return make_uint4(parts[0], parts[1], parts[2], parts[3]);
}

__device__ inline unsigned remainder_of_tail(Address tail, Address end) {
  unsigned state = 0;
  for (; tail < end; ++tail) {
    state ^= *reinterpret_cast<const unsigned char*>(tail);
    for (int bit = 0; bit < 8; ++bit) state = crc::times_x(state);
  }
  return state;
}

/// For each thread, the factor that advances its last four bytes to the end of the tile.
struct EndFactors {
  unsigned values[crc32c_threads] = {};

  constexpr EndFactors() {
    constexpr unsigned past_word = crc::factor_for(crc32c_word_size);
    unsigned factor = crc::factor_for(4);
    for (unsigned i = crc32c_threads; i-- > 0; factor = crc::multiply(factor, past_word)) {
      values[i] = factor;
    }
  }
};

__device__ constexpr EndFactors end_factors{};

/// The threads of a block read consecutive words, so each sees every 256th word of the tile. It
/// treats the bytes between as zeros, and skips them with four table look-ups.
extern "C" __global__ __launch_bounds__(crc32c_threads) void headrace_crc32c(
    const Crc32cParameters parameters) {
  constexpr unsigned past_round = crc::factor_for(crc32c_round_size);
  constexpr unsigned past_part = crc::factor_for(4);
  __shared__ unsigned table[4][256];
  __shared__ unsigned total;
  for (int byte = 0; byte < 4; ++byte) {
    table[byte][threadIdx.x] = crc::multiply(threadIdx.x << (8 * byte), past_round);
  }
  if (threadIdx.x == 0) total = 0;
  __syncthreads();

  const auto skip = [&](unsigned state) {
    return table[0][state & 0xff] ^ table[1][(state >> 8) & 0xff] ^ table[2][(state >> 16) & 0xff] ^
           table[3][state >> 24];
  };
  const long long begin = parameters.begin;
  const long long tile_size = 1LL * parameters.rounds_per_tile * crc32c_round_size;
  long long address =
      parameters.tail - (gridDim.x - blockIdx.x) * tile_size + threadIdx.x * crc32c_word_size;
  unsigned rounds = parameters.rounds_per_tile;
  uint4 state = make_uint4(0, 0, 0, 0);
  for (; rounds > 0 && address < begin; --rounds, address += crc32c_round_size) {
    state = load_clipped(address, begin);
  }
#pragma unroll 4
  for (; rounds > 0; --rounds, address += crc32c_round_size) {
    const uint4 word = *reinterpret_cast<const uint4*>(address);
    state = make_uint4(skip(state.x) ^ word.x, skip(state.y) ^ word.y, skip(state.z) ^ word.z,
                       skip(state.w) ^ word.w);
  }

  unsigned sum = crc::multiply(state.x, past_part) ^ state.y;
  sum = crc::multiply(sum, past_part) ^ state.z;
  sum = crc::multiply(sum, past_part) ^ state.w;
  sum = crc::multiply(sum, end_factors.values[threadIdx.x]);
  for (int distance = 16; distance > 0; distance /= 2) sum ^= __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicXor(&total, sum);
  __syncthreads();

  if (threadIdx.x != 0) return;
  auto* const results = reinterpret_cast<unsigned*>(parameters.results);
  results[blockIdx.x] = total;
  if (blockIdx.x == 0) results[gridDim.x] = remainder_of_tail(parameters.tail, parameters.end);
}

}  // namespace headrace::cuda
