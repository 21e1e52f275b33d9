#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "codec/codec.hpp"
#include "codec/layout.hpp"
#include "support/files.hpp"

// Plain bytes for the weight codec, and blocks made from them.
namespace support {

struct Sample {
  std::string name;
  headrace::codec::NumberLayout numbers;
  Bytes plain;  ///< One full block.

  [[nodiscard]] std::span<const std::byte> first(std::size_t size) const {
    return std::span{plain}.first(size - (size % numbers.size));
  }
};

/// `make` gives the bits of a number from its index, a normally distributed value and random bits.
template <typename Make>
Sample sample_of(std::string name, headrace::codec::NumberLayout numbers, Make make) {
  std::mt19937_64 random{name.size()};
  std::normal_distribution<double> normal;
  Bytes plain(headrace::codec::block_size);
  for (std::size_t index = 0; index < plain.size() / numbers.size; ++index) {
    const double value = normal(random);
    const auto bits = static_cast<std::uint64_t>(make(index, value, random()));
    std::memcpy(&plain[index * numbers.size], &bits, numbers.size);
  }
  return {.name = std::move(name), .numbers = numbers, .plain = std::move(plain)};
}

/// Between them, they have every size of number with planes of every mode.
inline const std::vector<Sample>& samples() {
  constexpr auto weight = [](double value) {
    return std::bit_cast<std::uint32_t>(static_cast<float>(0.02 * value));
  };
  static const std::vector<Sample> all{
      sample_of("bfloat16", {2, true}, [=](auto, double x, auto) { return weight(x) >> 16; }),
      sample_of("float32", {4, true}, [=](auto, double x, auto) { return weight(x); }),
      sample_of("widened", {4, true}, [=](auto, double x, auto) { return weight(x) >> 16 << 16; }),
      sample_of("float64", {8, true},
                [](auto, double x, auto) { return std::bit_cast<std::uint64_t>(x); }),
      sample_of("int8", {1, false}, [](auto, double x, auto) { return std::lround(20 * x); }),
      sample_of("int16", {2, false}, [](auto, double x, auto) { return std::lround(20 * x); }),
      sample_of("int64", {8, false}, [](auto, double x, auto) { return std::lround(900 * x); }),
      sample_of("mask", {1, false}, [](auto, double x, auto) { return x > 3; }),
      sample_of("constant", {4, true}, [](auto, auto, auto) { return 0xbf812345U; }),
      sample_of("noise", {2, true}, [](auto, auto, auto bits) { return bits; }),
      // Every value but one is as rare as a table allows, and they all fall into the same stream.
      sample_of("burst", {1, false},
                [](auto index, auto, auto bits) { return index / 16'384 == 3 ? bits : 0; }),
      sample_of("sparse", {8, false},
                [](auto, double x, auto bits) { return x > 1.5 ? bits : 0; }),
  };
  return all;
}

/// Sizes on both sides of a checksum's word, a row, a segment and a block.
inline constexpr std::size_t block_sizes[] = {8,     15,     24,     128,     1'031,   4'096,  9'000,
                                              32'768, 33'800, 99'999, 262'136, 262'144};

struct Block {
  headrace::codec::BlockCode code;
  Bytes stored;  ///< Padded.
  std::size_t plain_size;
};

constexpr std::size_t padded(std::size_t size) {
  return size + ((0 - size) % headrace::codec::block_alignment);
}

inline Block encoded(std::span<const std::byte> plain, headrace::codec::NumberLayout numbers) {
  Bytes room(headrace::codec::encoding_room, std::byte{0xee});
  const headrace::codec::BlockCode code = headrace::codec::encode(plain, numbers, room.data());
  return {.code = code,
          .stored = {room.data(), room.data() + padded(code.stored_size)},
          .plain_size = plain.size()};
}

/// Copies of an rANS block that are each damaged once: in every byte of the header, in `count`
/// bytes all over, in `count` bytes of the tables, and in the sizes and the kind.
inline std::vector<Block> damaged(const Block& block, unsigned count) {
  std::vector<Block> blocks;
  std::mt19937 random{block.code.stored_size};
  const auto flip = [&](std::size_t offset) {
    blocks.push_back(block);
    blocks.back().stored[offset] ^= std::byte{1} << (random() % 8);
  };
  headrace::codec::Layout layout{};
  std::memcpy(&layout.header, block.stored.data(), sizeof layout.header);
  layout.arrange(static_cast<unsigned>(block.plain_size));
  for (std::size_t offset = 0; offset < sizeof layout.header; ++offset) flip(offset);
  for (unsigned i = 0; i < count; ++i) {
    flip(random() % block.code.stored_size);
    if (const unsigned size = layout.tail - layout.tables[0]) flip(layout.tail - 1 - random() % size);
  }
  for (const unsigned size : {1U, 27U, block.code.stored_size - 1}) {
    blocks.push_back(block);
    blocks.back().code.stored_size = size;
    blocks.back().stored.resize(padded(size));
  }
  for (const std::size_t size : {block.plain_size - 1, block.plain_size - 1024}) {
    blocks.push_back(block);
    blocks.back().plain_size = size;
  }
  for (const int kind : {0, 2}) {
    blocks.push_back(block);
    blocks.back().code.kind = static_cast<headrace::codec::BlockKind>(kind);
  }
  return blocks;
}

}  // namespace support
