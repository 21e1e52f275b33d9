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
  const Address end = begin + size;
  const Address tail = end - size % crc_word_size;
  // A CRC starts from all ones, which is the same as inverting the first four bytes.
  const unsigned remainder = remainder_of_words<castagnoli>(begin, tail, castagnoli_factors,
                                                            [&](Address address, uint4 word) {
                                                              visit(word);
                                                              if (address == begin)
                                                                word.x = ~word.x;
                                                              return word;
                                                            });
  if (threadIdx.x != 0) return 0;
  return ~append_bytes(castagnoli, tail == begin ? ~0U : remainder, tail, end);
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
  encoder.start();
  const unsigned checksum = checksum_of(block.plain, block.plain_size, [&](uint4 word) {
    encoder.count({word.x, word.y, word.z, word.w}, numbers);
  });
  codec::BlockCode code = encoder.finish(global_pointer<codec::Byte>(block.plain), block.plain_size,
                                         numbers, global_pointer<codec::Byte>(block.stored));
  code.checksum = checksum;
  if (threadIdx.x == 0) listed.code = code;
}

}  // namespace headrace::cuda
