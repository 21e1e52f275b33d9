#include "codec/codec.hpp"

#include "base/crc.hpp"
#include "codec/avx2.hpp"
#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "codec/serial_threads.hpp"

namespace headrace::codec {
namespace {

namespace crc = base::crc;
constexpr crc::Polynomial castagnoli = crc::Polynomial::castagnoli;

/// The fastest code for segments that this CPU runs.
struct FastestSegments {
  static bool decode(const Byte* stored, Byte* plain, DecoderMemory& memory,
                     [[maybe_unused]] avx2::Summed& sum) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return avx2::decode_segments(stored, plain, memory, sum);
#endif
    return SegmentDecoder<SerialThreads>::run(stored, plain, memory);
  }

  static unsigned encode(const SegmentEncoding& segment) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return avx2::encode_segment(segment);
#endif
    return SegmentEncoder<SerialThreads>::encode(segment);
  }
};

}  // namespace

BlockFault decode(const BlockCode& code, const std::byte* stored, std::span<std::byte> plain,
                  bool verifies) noexcept {
  if (plain.size() > block_size) return BlockFault::malformed;
  const auto* const from = reinterpret_cast<const Byte*>(stored);
  auto* const to = reinterpret_cast<Byte*>(plain.data());
  DecoderMemory memory;
  avx2::Summed sum;
  if (!decode_block<SerialThreads>(
          code, from, to, static_cast<unsigned>(plain.size()), memory,
          [&] { return FastestSegments::decode(from, to, memory, sum); })) {
    return BlockFault::malformed;
  }
  if (!verifies) return BlockFault::none;
  const auto rest = plain.subspan(sum.size);
  const std::uint32_t remainder =
      crc::advance(castagnoli, sum.remainder, rest.size()) ^ crc::remainder(castagnoli, rest);
  const bool matches = crc::finish(castagnoli, remainder, plain.size()) == code.checksum;
  return matches ? BlockFault::none : BlockFault::bad_checksum;
}

BlockCode encode(std::span<const std::byte> plain, NumberLayout numbers,
                 std::byte* stored) noexcept {
  BlockEncoder<SerialThreads, FastestSegments> encoder;
  BlockCode code =
      encode_block(reinterpret_cast<const Byte*>(plain.data()), static_cast<unsigned>(plain.size()),
                   numbers, reinterpret_cast<Byte*>(stored), encoder);
  code.checksum = crc::checksum(castagnoli, plain);
  return code;
}

}  // namespace headrace::codec
