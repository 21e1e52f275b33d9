#pragma once

#include "codec/layout.hpp"
#include "cuda/kernels/parameters.hpp"

namespace headrace::cuda {

/// A thread block as the codec's group of threads. `codec::SerialThreads` describes the members.
struct BlockThreads {
  using Byte = codec::Byte;

  static constexpr unsigned lanes = codec::lane_count;
  static constexpr unsigned warps = codec_threads / lanes;
  static constexpr unsigned all_lanes = ~0U;

  template <typename T>
  struct PerLane {
    T own;

    T& operator[](unsigned) { return own; }
  };

  template <typename Work>
  static void once(Work work) {
    if (threadIdx.x == 0) work();
    __syncthreads();
  }

  template <typename Work>
  static void for_each(unsigned count, Work work) {
    share(threadIdx.x, codec_threads, count, work);
    __syncthreads();
  }

  template <typename Work>
  static bool all_of(unsigned count, Work work) {
    bool holds = true;
    share(threadIdx.x, codec_threads, count, [&](unsigned index) { holds &= work(index); });
    return __syncthreads_and(holds);
  }

  template <typename Work>
  static void for_each_by_warp(unsigned count, Work work) {
    share(warp(), warps, count, work);
    __syncthreads();
  }

  template <typename Work>
  static bool all_of_by_warp(unsigned count, Work work) {
    bool holds = true;
    share(warp(), warps, count, [&](unsigned index) { holds &= work(index); });
    return __syncthreads_and(holds);
  }

  /// Both addresses must be even.
  static void copy(Byte* to, const Byte* from, unsigned size) {
    const Address low_bits = reinterpret_cast<Address>(to) | reinterpret_cast<Address>(from);
    const unsigned done = low_bits % sizeof(uint4) == 0 ? copy_as<uint4, 2>(to, from, size)
                                                        : copy_as<codec::Word, 8>(to, from, size);
    for_each(size - done, [&](unsigned index) { to[done + index] = from[done + index]; });
  }

  template <typename Work>
  static void each_lane(Work work) {
    work(lane());
  }

  template <typename Work>
  static void for_each_in_warp(unsigned count, Work work) {
    share(lane(), lanes, count, work);
  }

  static void sync_lanes() { __syncwarp(); }

  static unsigned take_number(unsigned& next, bool wants) {
    const unsigned wanting = __ballot_sync(all_lanes, wants);
    const unsigned own = next + __popc(wanting & ((1U << lane()) - 1));
    next += __popc(wanting);
    return own;
  }

  template <typename Work>
  static void loop(unsigned begin, unsigned end, Work work) {
    share(begin, 1, end, work);
  }

  static void add_atomically(unsigned& sum, unsigned value) { atomicAdd(&sum, value); }

  template <typename T>
  static T load(const Byte* from) {
    return *reinterpret_cast<const T*>(from);
  }

  template <typename T>
  static void store(Byte* to, const T& value) {
    *reinterpret_cast<T*>(to) = value;
  }

  static unsigned pick_bytes(unsigned low, unsigned high, unsigned picks) {
    return __byte_perm(low, high, picks);
  }

  static unsigned byte_of(unsigned quad, unsigned index) {
    return __byte_perm(quad, 0, 0x4440 + index);
  }

  static unsigned top_bit(unsigned bits) { return 31 - __clz(bits); }

 private:
  static unsigned lane() { return threadIdx.x % lanes; }

  /// The shuffle tells the compiler that all lanes have the same value, and so stay together.
  static unsigned warp() { return __shfl_sync(all_lanes, threadIdx.x / lanes, 0); }

  template <typename Work>
  static void share(unsigned first, unsigned stride, unsigned count, Work work) {
#pragma unroll 1
    for (unsigned index = first; index < count; index += stride) work(index);
  }

  /// Copies the whole `T`s and returns their size. Each thread has `Depth` loads in flight.
  template <typename T, unsigned Depth>
  static unsigned copy_as(Byte* to, const Byte* from, unsigned size) {
    const unsigned count = size / sizeof(T);
    share(threadIdx.x, Depth * codec_threads, count, [&](unsigned first) {
      const T* const source = reinterpret_cast<const T*>(from) + first;
      T values[Depth] = {};
      for (unsigned i = 0; i < Depth; ++i) {
        if (first + i * codec_threads < count) values[i] = source[i * codec_threads];
      }
      T* const target = reinterpret_cast<T*>(to) + first;
      for (unsigned i = 0; i < Depth; ++i) {
        if (first + i * codec_threads < count) target[i * codec_threads] = values[i];
      }
    });
    return count * sizeof(T);
  }
};

}  // namespace headrace::cuda
