#pragma once

#include <cstdint>
#include <span>

#include <headrace/buffer.hpp>
#include <headrace/stream.hpp>

#include "codec/block.hpp"

namespace headrace::benchmarks {

/// The weight codec alone, on bfloat16 numbers and with checksums: one launch for all the blocks
/// on a GPU, and the calling thread on the host. Its calls give the seconds that one pass takes.
class Coder {
 public:
  /// `plain` is on `device`. It is what `encode` reads and what `decode` fills.
  Coder(std::span<std::byte> plain, Device device);

  [[nodiscard]] double encode();
  /// Throws if a block has a fault.
  [[nodiscard]] double decode();

  /// The size of the encoded blocks, with their padding.
  [[nodiscard]] std::uint64_t stored_size() const;

 private:
  [[nodiscard]] std::span<std::byte> plain_block(std::size_t index) const;
  [[nodiscard]] std::byte* stored_block(std::size_t index);

  std::span<std::byte> plain_;
  Stream stream_;
  Buffer stored_;
  Buffer encoding_memory_;
  Buffer decoding_memory_;
  std::span<codec::BlockEncoding> encodings_;
  std::span<codec::BlockDecoding> decodings_;
};

}  // namespace headrace::benchmarks
