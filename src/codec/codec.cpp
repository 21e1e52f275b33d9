#include "codec/codec.hpp"

#include "base/crc.hpp"
#include "codec/avx2.hpp"
#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "codec/serial_threads.hpp"

namespace headrace::codec {
namespace {

#if defined(__x86_64__)
using VectorDecoder = Avx2SegmentDecoder;
using VectorEncoder = Avx2SegmentEncoder;
bool has_vectors() noexcept { return __builtin_cpu_supports("avx2"); }
#else
using VectorDecoder = SegmentDecoder<SerialThreads>;
using VectorEncoder = SegmentEncoder<SerialThreads>;
bool has_vectors() noexcept { return false; }
#endif

unsigned checksum_of(std::span<const std::byte> plain) noexcept {
  return base::crc::checksum(base::crc::Polynomial::castagnoli, plain);
}

template <typename Segments>
bool decode_by(const BlockCode& code, const std::byte* stored, std::span<std::byte> plain) {
  DecoderMemory memory;
  return decode_block<SerialThreads, Segments>(code, reinterpret_cast<const Byte*>(stored),
                                               reinterpret_cast<Byte*>(plain.data()),
                                               static_cast<unsigned>(plain.size()), memory);
}

template <typename Segments>
BlockCode encode_by(std::span<const std::byte> plain, NumberLayout numbers, std::byte* stored) {
  BlockEncoder<SerialThreads, Segments> encoder;
  return encode_block(reinterpret_cast<const Byte*>(plain.data()),
                      static_cast<unsigned>(plain.size()), numbers, reinterpret_cast<Byte*>(stored),
                      encoder);
}

}  // namespace

BlockFault decode(const BlockCode& code, const std::byte* stored, std::span<std::byte> plain,
                  bool verifies) noexcept {
  if (plain.size() > block_size) return BlockFault::malformed;
  const bool is_valid = has_vectors()
                            ? decode_by<VectorDecoder>(code, stored, plain)
                            : decode_by<SegmentDecoder<SerialThreads>>(code, stored, plain);
  if (!is_valid) return BlockFault::malformed;
  return verifies && checksum_of(plain) != code.checksum ? BlockFault::bad_checksum
                                                         : BlockFault::none;
}

BlockCode encode(std::span<const std::byte> plain, NumberLayout numbers,
                 std::byte* stored) noexcept {
  BlockCode code = has_vectors() ? encode_by<VectorEncoder>(plain, numbers, stored)
                                 : encode_by<SegmentEncoder<SerialThreads>>(plain, numbers, stored);
  code.checksum = checksum_of(plain);
  return code;
}

}  // namespace headrace::codec
