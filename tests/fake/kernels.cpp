// Host twins of the built-in kernels.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "codec/serial_threads.hpp"
#include "cuda/kernels/parameters.hpp"
#include "fake/state.hpp"
#include "fake/twins.hpp"
#include "support/reference_crc.hpp"

namespace fake {
namespace {

using namespace headrace::cuda;
namespace codec = headrace::codec;

void run_crc(const CrcParameters& parameters, unsigned blocks) {
  auto* const tiles =
      reinterpret_cast<CrcTile*>(resolve(parameters.tiles, blocks * sizeof(CrcTile)));
  const bool is_zip = parameters.polynomial == headrace::base::crc::Polynomial::zip;
  for (CrcTile& tile : std::span{tiles, blocks}) {
    const std::span bytes{resolve(tile.begin, tile.length), tile.length};
    tile.remainder = is_zip ? support::crc_update<support::zip_polynomial>(0, bytes)
                            : support::crc_update(0, bytes);
  }
}

void run_convert(const ConvertParameters& parameters, unsigned blocks) {
  const auto* const runs =
      reinterpret_cast<const NumberRun*>(resolve(parameters.runs, blocks * sizeof(NumberRun)));
  for (const NumberRun& run : std::span{runs, blocks}) {
    const std::size_t from_size = size_of(run.conversion.from);
    const std::size_t to_size = size_of(run.conversion.to);
    const std::byte* const stored = resolve(run.stored, run.count * from_size);
    const CheckedConversion<> checked{run.conversion};
    for (std::size_t i = 0; i < run.count; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, stored + (i * from_size), from_size);
      const Converted result = parameters.overflows != 0
                                   ? checked.exact(bits)
                                   : Converted{convert(run.conversion, bits), false};
      if (result.overflows) {
        *resolve(parameters.overflows + static_cast<Address>(&run - runs), 1) = std::byte{1};
      }
      const auto place = static_cast<Address>(parameters.order.place_of(run.first_index + i));
      std::memcpy(resolve(run.origin + (place * to_size), to_size), &result.bits, to_size);
    }
  }
}

void run_repack(const RepackParameters& parameters, unsigned blocks) {
  const auto* const groups =
      reinterpret_cast<const RowGroup*>(resolve(parameters.groups, blocks * sizeof(RowGroup)));
  for (const RowGroup& group : std::span{groups, blocks}) {
    for (Address row = 0; row < group.count; ++row) {
      std::byte* const apart = resolve(group.memory + (row * group.stride), group.length);
      std::byte* const dense =
          resolve(parameters.packed + group.packed_offset + (row * group.length), group.length);
      std::memcpy(parameters.is_unpacking ? apart : dense, parameters.is_unpacking ? dense : apart,
                  group.length);
    }
  }
}

/// The codec's kernels load 16 bytes at a time, which a GPU refuses at an unaligned address.
codec::Byte* resolve_aligned(Address address, std::size_t size) {
  if (address % codec::block_alignment != 0) {
    std::fputs("fake driver: a block of the codec is not aligned\n", stderr);
    std::abort();
  }
  return reinterpret_cast<codec::Byte*>(resolve(address, size));
}

void run_decode(const DecodeParameters& parameters, unsigned blocks) {
  auto* const list = reinterpret_cast<codec::BlockDecoding*>(
      resolve(parameters.blocks, blocks * sizeof(codec::BlockDecoding)));
  for (codec::BlockDecoding& block : std::span{list, blocks}) {
    const codec::Byte* const stored = resolve_aligned(block.stored, block.code.stored_size);
    const std::span plain{resolve_aligned(block.plain, block.plain_size), block.plain_size};
    codec::DecoderMemory memory;
    if (!codec::decode_block<codec::SerialThreads>(block.code, stored, plain.data(),
                                                   block.plain_size, memory)) {
      block.fault = codec::BlockFault::malformed;
    } else if (parameters.verifies &&
               support::reference_crc(std::as_bytes(plain)) != block.code.checksum) {
      block.fault = codec::BlockFault::bad_checksum;
    }
  }
}

void run_encode(const EncodeParameters& parameters, unsigned blocks) {
  auto* const list = reinterpret_cast<codec::BlockEncoding*>(
      resolve(parameters.blocks, blocks * sizeof(codec::BlockEncoding)));
  for (codec::BlockEncoding& block : std::span{list, blocks}) {
    const std::span plain{resolve_aligned(block.plain, block.plain_size), block.plain_size};
    codec::BlockEncoder<codec::SerialThreads> encoder;
    block.code = codec::encode_block(plain.data(), block.plain_size, block.numbers,
                                     resolve_aligned(block.stored, codec::encoding_room), encoder);
    block.code.checksum = support::reference_crc(std::as_bytes(plain));
  }
}

template <typename Parameters, void (*Run)(const Parameters&, unsigned)>
std::function<void()> bind(void** arguments, Triple grid, Triple /*block*/) {
  return [copy = *static_cast<const Parameters*>(arguments[0]), grid] { Run(copy, grid.x); };
}

}  // namespace

std::span<const Twin> built_in_twins() {
  static constexpr std::array twins{Twin{"headrace_convert", bind<ConvertParameters, run_convert>},
                                    Twin{"headrace_crc", bind<CrcParameters, run_crc>},
                                    Twin{"headrace_decode", bind<DecodeParameters, run_decode>},
                                    Twin{"headrace_encode", bind<EncodeParameters, run_encode>},
                                    Twin{"headrace_repack", bind<RepackParameters, run_repack>}};
  return twins;
}

}  // namespace fake
