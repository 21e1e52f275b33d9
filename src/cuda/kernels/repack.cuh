#pragma once

#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

template <typename Word>
__device__ void move_rows(const RowGroup& group, Address packed, bool is_unpacking) {
  const unsigned row_words = group.length / sizeof(Word);
  auto* const dense = reinterpret_cast<Word*>(packed);
  for (unsigned i = threadIdx.x; i < row_words * group.count; i += repack_threads) {
    Word& apart =
        reinterpret_cast<Word*>(group.memory + i / row_words * group.stride)[i % row_words];
    if (is_unpacking) {
      apart = dense[i];
    } else {
      dense[i] = apart;
    }
  }
}

/// Scatters rows out of a packed buffer, or gathers them into it, in the widest words that fit.
extern "C" __global__ __launch_bounds__(repack_threads) void headrace_repack(
    const RepackParameters parameters) {
  // The groups are in host memory, so one thread fetches for all.
  __shared__ RowGroup shared;
  if (threadIdx.x == 0) shared = reinterpret_cast<const RowGroup*>(parameters.groups)[blockIdx.x];
  __syncthreads();

  const RowGroup group = shared;
  const Address packed = parameters.packed + group.packed_offset;
  const Address low_bits = packed | group.memory | group.stride | group.length;
  if (low_bits % 16 == 0) {
    move_rows<uint4>(group, packed, parameters.is_unpacking);
  } else if (low_bits % 4 == 0) {
    move_rows<unsigned>(group, packed, parameters.is_unpacking);
  } else {
    move_rows<unsigned char>(group, packed, parameters.is_unpacking);
  }
}

}  // namespace headrace::cuda
