#pragma once

#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

__device__ inline Bits load_number(Address address, unsigned size) {
  if ((address & (size - 1)) == 0) {
    if (size == 2) return *reinterpret_cast<const unsigned short*>(address);
    if (size == 4) return *reinterpret_cast<const unsigned*>(address);
    if (size == 8) return *reinterpret_cast<const Bits*>(address);
  }
  Bits bits = 0;
  while (size-- > 0) bits = bits << 8 | *reinterpret_cast<const unsigned char*>(address + size);
  return bits;
}

__device__ inline void store_number(Address address, unsigned size, Bits bits) {
  if (size == 1 || (address & (size - 1)) != 0) {
    for (; size-- > 0; bits >>= 8) *reinterpret_cast<unsigned char*>(address++) = bits;
  } else if (size == 2) {
    *reinterpret_cast<unsigned short*>(address) = bits;
  } else if (size == 4) {
    *reinterpret_cast<unsigned*>(address) = bits;
  } else {
    *reinterpret_cast<Bits*>(address) = bits;
  }
}

/// Casts, swaps and reorders stored numbers into their places. Either side may be unaligned.
extern "C" __global__ __launch_bounds__(convert_threads) void headrace_convert(
    const ConvertParameters parameters) {
  // The runs are in host memory, so one thread fetches for all.
  __shared__ NumberRun shared;
  if (threadIdx.x == 0) shared = reinterpret_cast<const NumberRun*>(parameters.runs)[blockIdx.x];
  __syncthreads();

  const NumberRun run = shared;
  const unsigned from_size = size_of(run.conversion.from);
  const unsigned to_size = size_of(run.conversion.to);
  const CheckedConversion<> checked{run.conversion};
  bool overflows = false;
  for (unsigned i = threadIdx.x; i < run.count; i += convert_threads) {
    const Bits stored = load_number(run.stored + i * from_size, from_size);
    const Converted result = parameters.overflows != 0
                                 ? checked.exact(stored)
                                 : Converted{convert(run.conversion, stored), false};
    overflows |= result.overflows;
    store_number(run.origin + parameters.order.place_of(run.first_index + i) * to_size, to_size,
                 result.bits);
  }
  if (overflows) reinterpret_cast<bool*>(parameters.overflows)[blockIdx.x] = true;
}

}  // namespace headrace::cuda
