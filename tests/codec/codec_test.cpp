#include "codec/codec.hpp"

#include <cfenv>
#include <cmath>

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "codec/serial_threads.hpp"
#include "support/blocks.hpp"
#include "support/test.hpp"

namespace headrace::codec {
namespace {

const Sample& sample_named(std::string_view name) {
  return *std::ranges::find(samples(), name, &Sample::name);
}

Bytes bytes_of(std::initializer_list<int> values) {
  Bytes bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

struct Decoded {
  BlockFault fault;
  Bytes plain;
};

/// Decodes as the library does, and expects the same of the code that the kernels run.
Decoded decoded(const Block& block, bool verifies = true) {
  Decoded result{.fault = BlockFault::none, .plain = Bytes(block.plain_size)};
  result.fault = decode(block.code, block.stored.data(), result.plain, verifies);
  Bytes portable(block.plain_size);
  DecoderMemory memory;
  const bool is_valid = decode_block<SerialThreads>(
      block.code, reinterpret_cast<const Byte*>(block.stored.data()),
      reinterpret_cast<Byte*>(portable.data()), static_cast<unsigned>(portable.size()), memory);
  EXPECT_EQ(is_valid, result.fault != BlockFault::malformed);
  EXPECT_TRUE(!is_valid || portable == result.plain);
  return result;
}

Bytes encoded_portably(std::span<const std::byte> plain, NumberLayout numbers) {
  Bytes room(encoding_room, std::byte{0x11});
  BlockEncoder<SerialThreads> encoder;
  const BlockCode code =
      encode_block(reinterpret_cast<const Byte*>(plain.data()), static_cast<unsigned>(plain.size()),
                   numbers, reinterpret_cast<Byte*>(room.data()), encoder);
  room.resize(padded(code.stored_size));
  return room;
}

double ratio_of(std::string_view name) {
  const Sample& sample = sample_named(name);
  return double{block_size} / encoded(sample.plain, sample.numbers).code.stored_size;
}

/// A block that is worked out from docs/reference/hrz.md: one row and a tail of one number.
struct BlockFromSpecification {
  Bytes header = bytes_of({2, 1, 0b01, 0b10, 0x03, 1, 0, 0, 0, 0, 0, 0, 64, 0});
  // With two halves of 2,048 slots, a step removes bit 11 from the state and decodes by it. So
  // these states give the entries 1, 0, 0, 1 and end at 2^15, with no word read.
  unsigned state = (1U << 19) | (0b1001U << 11);
  Bytes words;
  Bytes table = bytes_of({0x7f, 0x00, 0x00, 0x80, 0x00, 0x08});

  [[nodiscard]] Block block() const {
    Bytes stored = header;
    stored.resize(28 + 128);
    for (std::size_t lane = 0; lane < 32; ++lane) std::memcpy(&stored[28 + (4 * lane)], &state, 4);
    for (const Bytes& more : {words, table, bytes_of({0x12, 0x34})}) {
      for (const std::byte byte : more) stored.push_back(byte);
    }
    const auto size = static_cast<unsigned>(stored.size());
    stored.resize(padded(size));
    return {.code = {.stored_size = size, .checksum = 0, .kind = BlockKind::rans},
            .stored = stored,
            .plain_size = 258};
  }
};

TEST(Codec, DecodesABlockAsTheSpecificationSays) {
  // 0x8003 and 0x7f03, rotated right.
  const Bytes four = bytes_of({0x01, 0xc0, 0x81, 0xbf, 0x81, 0xbf, 0x01, 0xc0});
  Bytes expected;
  for (std::size_t i = 0; i < 256; ++i) expected.push_back(four[i % four.size()]);
  expected.push_back(std::byte{0x12});
  expected.push_back(std::byte{0x34});
  const Decoded result = decoded(BlockFromSpecification{}.block(), false);
  EXPECT_EQ(result.fault, BlockFault::none);
  EXPECT_EQ(result.plain, expected);
}

TEST(Codec, RefusesWhatTheSpecificationForbidsEvenWithoutTheChecksum) {
  using Parts = BlockFromSpecification;
  const auto refuses = [](void (*change)(Parts&)) {
    Parts parts;
    change(parts);
    return decoded(parts.block(), false).fault == BlockFault::malformed;
  };
  EXPECT_TRUE(refuses([](Parts& parts) { parts.header[0] = std::byte{3}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.header[1] = std::byte{2}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.header[2] = std::byte{0b011}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.header[2] = std::byte{0b101}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.header[6] = std::byte{1}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.table[1] = std::byte{1}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.table[5] = std::byte{0x00}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.table[5] = std::byte{0x10}; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.table.push_back({}); }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.state += 1; })) << "It ends above 2^15";
  EXPECT_TRUE(refuses([](Parts& parts) { parts.state |= 1U << 31; }));
  EXPECT_TRUE(refuses([](Parts& parts) { parts.state = 1U << 15; })) << "It runs out of words";
  EXPECT_TRUE(refuses([](Parts& parts) {
    parts.header[12] = std::byte{65};
    parts.words.resize(2);
  })) << "A word is left over";
}

TEST(Codec, GivesBackEveryTypeAtEverySizeByTheSameBytesOnEveryCpu) {
  for (const Sample& sample : samples()) {
    for (const std::size_t size : block_sizes) {
      SCOPED_TRACE(sample.name + " " + std::to_string(size));
      const auto plain = sample.first(size);
      const Block block = encoded(plain, sample.numbers);
      EXPECT_EQ(block.code.checksum, reference_crc(plain));
      EXPECT_LE(block.code.stored_size, plain.size());
      EXPECT_EQ(block.code.kind == BlockKind::raw, block.code.stored_size == plain.size());
      EXPECT_TRUE(block.stored == encoded_portably(plain, sample.numbers));
      EXPECT_EQ(Bytes(block.stored.begin() + block.code.stored_size, block.stored.end()),
                Bytes(block.stored.size() - block.code.stored_size));
      const Decoded result = decoded(block);
      EXPECT_EQ(result.fault, BlockFault::none);
      EXPECT_TRUE(std::ranges::equal(result.plain, plain));
    }
  }
}

TEST(Codec, TakesPlainBytesAtAnyAddress) {
  const Sample& sample = sample_named("float32");
  const auto plain = sample.first(40'000);
  const Block block = encoded(plain, sample.numbers);
  Bytes memory(plain.size() + 2, std::byte{poison});
  const auto unaligned = std::span{memory}.subspan(1, plain.size());
  EXPECT_EQ(decode(block.code, block.stored.data(), unaligned, true), BlockFault::none);
  EXPECT_EQ(memory.front(), std::byte{poison});
  EXPECT_EQ(memory.back(), std::byte{poison});
  EXPECT_TRUE(encoded(unaligned, sample.numbers).stored == block.stored);
}

TEST(Codec, TheRoundingModeOfTheProgramChangesNoByte) {
  const Sample& sample = sample_named("int64");
  const Bytes expected = encoded_portably(sample.plain, sample.numbers);
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    std::fesetround(mode);
    const Block block = encoded(sample.plain, sample.numbers);
    std::fesetround(FE_TONEAREST);
    EXPECT_TRUE(block.stored == expected) << mode;
  }
}

TEST(Codec, ComesCloseToTheEntropy) {
  // The exponent of a normally distributed float has 2.55 bits, and an integer that is rounded from
  // one has log2(deviation * sqrt(2 pi e)).
  EXPECT_GT(ratio_of("bfloat16"), 0.99 * 16 / (8 + 2.55));
  EXPECT_GT(ratio_of("float32"), 0.99 * 32 / (24 + 2.55));
  EXPECT_GT(ratio_of("widened"), 0.98 * 32 / (8 + 2.55));
  EXPECT_GT(ratio_of("int8"), 0.99 * 8 / std::log2(20 * 4.1327));
  EXPECT_EQ(ratio_of("constant"), block_size / 28.0);
  EXPECT_EQ(ratio_of("noise"), 1);
}

TEST(Codec, DamageNeverGivesAWrongValue) {
  for (const Sample& sample : samples()) {
    const Block block = encoded(sample.first(35'000), sample.numbers);
    if (block.code.kind == BlockKind::raw) continue;
    for (const Block& other : damaged(block, 20)) {
      const Decoded result = decoded(other);
      EXPECT_TRUE(result.fault != BlockFault::none ||
                  std::ranges::equal(result.plain, sample.first(35'000)))
          << sample.name;
    }
  }
}

TEST(Codec, ChecksTheChecksumOnlyIfAsked) {
  for (const char* name : {"bfloat16", "noise"}) {
    Block block = encoded(sample_named(name).first(9'000), sample_named(name).numbers);
    block.stored[40] ^= std::byte{1};
    EXPECT_EQ(decoded(block, true).fault, BlockFault::bad_checksum);
    EXPECT_EQ(decoded(block, false).fault, BlockFault::none);
  }
}

}  // namespace
}  // namespace headrace::codec
