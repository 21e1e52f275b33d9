#pragma once

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "cuda/kernels/block_threads.cuh"
#include "cuda/kernels/crc.cuh"
#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

static_assert(codec_threads == crc_threads && codec::block_alignment == crc_word_size);
static_assert(codec_threads == codec::max_segments * codec::lane_count);

/// Four thread blocks fit a multiprocessor's shared memory, and this leaves registers for as many.
inline constexpr unsigned codec_blocks_at_once = 4;

template <typename T>
__device__ T* global_pointer(Address address) {
  T* const pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// A copy in shared memory of what lies in host memory. One request crosses PCIe for all of it.
template <typename T>
__device__ const T& fetch_once(const T& listed) {
  constexpr unsigned count = sizeof(T) / sizeof(Address);
  __shared__ Address copy[count];
  BlockThreads::for_each(count, [&](unsigned index) {
    copy[index] = reinterpret_cast<const Address*>(&listed)[index];
  });
  return *reinterpret_cast<const T*>(copy);
}

/// For the first thread, the CRC-32C of aligned bytes. Some thread visits each whole word of them.
template <typename Visit>
__device__ unsigned checksum_of(Address begin, unsigned size, Visit visit) {
  constexpr auto castagnoli = crc::Polynomial::castagnoli;
  constexpr int depth = 4;  // A thread has this many loads in flight.
  constexpr int stride = depth * crc_threads;
  const uint4* const words = global_pointer<const uint4>(begin);
  const int count = size / crc_word_size;
  CrcRounds<castagnoli> rounds;
  // The first rounds are padded with leading zeros, which change no remainder.
#pragma unroll 1
  for (int first = threadIdx.x - (stride - count % stride) % stride; first < count; first += stride) {
    uint4 loaded[depth] = {};
    for (int i = 0, index = first; i < depth; ++i, index += crc_threads) {
      if (index >= 0) loaded[i] = words[index];
    }
#pragma unroll
    for (int i = 0, index = first; i < depth; ++i, index += crc_threads) {
      if (index >= 0) visit(loaded[i]);
      // A CRC starts from all ones, which is the same as inverting the first four bytes.
      if (index == 0) loaded[i].x = ~loaded[i].x;
      rounds.add(loaded[i]);
    }
  }
  const unsigned remainder = rounds.finish(castagnoli_factors);
  if (threadIdx.x != 0) return 0;
  return ~append_bytes(castagnoli, count == 0 ? ~0U : remainder, begin + count * crc_word_size,
                       begin + size);
}

/// Decodes a block and checks its checksum.
extern "C" __global__ __launch_bounds__(codec_threads, codec_blocks_at_once) void headrace_decode(
    const DecodeParameters parameters) {
  __shared__ codec::DecoderMemory memory;
  auto& listed = reinterpret_cast<codec::BlockDecoding*>(parameters.blocks)[blockIdx.x];
  const codec::BlockDecoding& block = fetch_once(listed);

  codec::BlockFault fault = codec::BlockFault::none;
  if (!codec::decode_block<BlockThreads>(block.code, global_pointer<codec::Byte>(block.stored),
                                         global_pointer<codec::Byte>(block.plain), block.plain_size,
                                         memory)) {
    fault = codec::BlockFault::malformed;
  } else if (parameters.verifies &&
             checksum_of(block.plain, block.plain_size, [](uint4) {}) != block.code.checksum) {
    fault = codec::BlockFault::bad_checksum;
  }
  if (threadIdx.x == 0 && fault != codec::BlockFault::none) listed.fault = fault;
}

/// Encodes a block and computes its checksum.
extern "C" __global__ __launch_bounds__(codec_threads, codec_blocks_at_once) void headrace_encode(
    const EncodeParameters parameters) {
  __shared__ codec::BlockEncoder<BlockThreads> encoder;
  auto& listed = reinterpret_cast<codec::BlockEncoding*>(parameters.blocks)[blockIdx.x];
  const codec::BlockEncoding& block = fetch_once(listed);

  const codec::NumberLayout numbers = block.numbers;
  const auto count = encoder.start(numbers);
  const unsigned checksum = checksum_of(block.plain, block.plain_size, [&](uint4 word) {
    count({word.x, word.y, word.z, word.w});
  });
  codec::BlockCode code = encoder.finish(global_pointer<codec::Byte>(block.plain), block.plain_size,
                                         numbers, global_pointer<codec::Byte>(block.stored));
  code.checksum = checksum;
  if (threadIdx.x == 0) listed.code = code;
}

}  // namespace headrace::cuda
