// The codec's kernels against the host. Each block has allocations of its own and of its exact size,
// so that compute-sanitizer and the fake driver see any access beyond them.

#include "cuda/kernels.hpp"

#include "support/blocks.hpp"
#include "support/test.hpp"

namespace headrace::codec {
namespace {

using CodecKernels = GpuTest;

unsigned long long address_of(const Buffer& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data());
}

template <typename T>
struct MappedList {
  explicit MappedList(std::size_t count)
      : memory{count * sizeof(T), gpu, {.kind = MemoryKind::mapped}},
        items{reinterpret_cast<T*>(memory.data()), count} {}

  Buffer memory;
  std::span<T> items;
};

/// Decodes all blocks by one launch, and expects the faults and the bytes that the host gives.
void expect_decoding_as_on_host(const std::vector<Block>& blocks, bool verifies) {
  const MappedList<BlockDecoding> list{blocks.size()};
  std::vector<Buffer> stored;
  std::vector<Buffer> plain;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    list.items[i] = {.stored = address_of(stored.emplace_back(upload(blocks[i].stored, gpu))),
                     .plain = address_of(plain.emplace_back(blocks[i].plain_size, gpu)),
                     .code = blocks[i].code,
                     .plain_size = static_cast<unsigned>(blocks[i].plain_size),
                     .fault = BlockFault::none};
  }
  const Stream stream{gpu};
  cuda::launch_decode(list.items, verifies, stream);
  stream.synchronize();
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    Bytes expected(blocks[i].plain_size);
    const BlockFault fault = decode(blocks[i].code, blocks[i].stored.data(), expected, verifies);
    EXPECT_EQ(list.items[i].fault, fault) << i;
    EXPECT_TRUE(fault == BlockFault::malformed || download(plain[i]) == expected) << i;
  }
}

TEST_F(CodecKernels, EncodeTheBytesOfTheHost) {
  const MappedList<BlockEncoding> list{std::size(block_sizes)};
  const Stream stream{gpu};
  for (const Sample& sample : samples()) {
    std::vector<Buffer> plain;
    std::vector<Buffer> stored;
    for (std::size_t i = 0; i < list.items.size(); ++i) {
      plain.push_back(upload(sample.first(block_sizes[i]), gpu));
      list.items[i] = {.plain = address_of(plain[i]),
                       .stored = address_of(stored.emplace_back(encoding_room, gpu)),
                       .code = {},
                       .plain_size = static_cast<unsigned>(plain[i].size()),
                       .numbers = sample.numbers};
    }
    cuda::launch_encode(list.items, stream);
    stream.synchronize();
    for (std::size_t i = 0; i < list.items.size(); ++i) {
      SCOPED_TRACE(sample.name + " " + std::to_string(block_sizes[i]));
      const Block expected = encoded(sample.first(block_sizes[i]), sample.numbers);
      EXPECT_EQ(list.items[i].code.kind, expected.code.kind);
      EXPECT_EQ(list.items[i].code.checksum, expected.code.checksum);
      ASSERT_EQ(list.items[i].code.stored_size, expected.code.stored_size);
      EXPECT_TRUE(download(stored[i].span().first(expected.stored.size())) == expected.stored);
    }
  }
}

TEST_F(CodecKernels, DecodeEveryTypeAtEverySize) {
  for (const Sample& sample : samples()) {
    SCOPED_TRACE(sample.name);
    std::vector<Block> blocks;
    for (const std::size_t size : block_sizes) {
      blocks.push_back(encoded(sample.first(size), sample.numbers));
    }
    expect_decoding_as_on_host(blocks, true);
  }
}

TEST_F(CodecKernels, FindTheFaultsThatTheHostFindsInDamagedBlocks) {
  for (const Sample& sample : samples()) {
    SCOPED_TRACE(sample.name);
    const Block block = encoded(sample.first(35'000), sample.numbers);
    if (block.code.kind == BlockKind::raw) continue;
    for (const bool verifies : {true, false}) {
      expect_decoding_as_on_host(damaged(block, 6), verifies);
    }
  }
}

}  // namespace
}  // namespace headrace::codec
