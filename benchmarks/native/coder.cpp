#include "coder.hpp"

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "base/size.hpp"
#include "codec/codec.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"

namespace headrace::benchmarks {
namespace {

constexpr codec::NumberLayout bfloat16{.size = 2, .is_float = true};

std::size_t blocks_in(std::span<const std::byte> plain) {
  return base::divide_up(plain.size(), codec::block_size);
}

/// Memory that both the host and the device's kernels can address.
Buffer list_memory(std::size_t size, Device device) {
  return {size, device, {.kind = device.is_host() ? MemoryKind::pageable : MemoryKind::mapped}};
}

template <typename Block>
std::span<Block> list_in(Buffer& memory) {
  return {reinterpret_cast<Block*>(memory.data()), memory.size() / sizeof(Block)};
}

/// A launch is over in milliseconds, so a GPU runs several, after one that wakes it.
double seconds_of(const std::function<void()>& pass, StreamView stream) {
  const bool is_host = stream.device().is_host();
  const int passes = is_host ? 1 : 5;
  Event start{stream.device(), EventTiming::on};
  Event end{stream.device(), EventTiming::on};
  if (!is_host) pass();
  start.record(stream);
  for (int i = 0; i < passes; ++i) pass();
  end.record(stream);
  return end.seconds_since(start) / passes;
}

}  // namespace

Coder::Coder(std::span<std::byte> plain, Device device)
    : plain_{plain},
      stream_{device},
      stored_{blocks_in(plain) * codec::encoding_room, device},
      encoding_memory_{list_memory(blocks_in(plain) * sizeof(codec::BlockEncoding), device)},
      decoding_memory_{list_memory(blocks_in(plain) * sizeof(codec::BlockDecoding), device)},
      encodings_{list_in<codec::BlockEncoding>(encoding_memory_)},
      decodings_{list_in<codec::BlockDecoding>(decoding_memory_)} {}

double Coder::encode() {
  fill(stored_, 0);
  for (std::size_t i = 0; i < encodings_.size(); ++i) {
    encodings_[i] = {.plain = cuda::device_pointer(plain_block(i).data()),
                     .stored = cuda::device_pointer(stored_block(i)),
                     .code = {},
                     .plain_size = static_cast<unsigned>(plain_block(i).size()),
                     .numbers = bfloat16};
  }
  const auto pass = [&] {
    if (!stream_.device().is_host()) return cuda::launch_encode(encodings_, stream_);
    for (std::size_t i = 0; i < encodings_.size(); ++i) {
      encodings_[i].code = codec::encode(plain_block(i), bfloat16, stored_block(i));
    }
  };
  return seconds_of(pass, stream_);
}

double Coder::decode() {
  fill(plain_, 0);
  std::ranges::transform(encodings_, decodings_.begin(), [](const codec::BlockEncoding& block) {
    return codec::BlockDecoding{.stored = block.stored,
                                .plain = block.plain,
                                .code = block.code,
                                .plain_size = block.plain_size,
                                .fault = codec::BlockFault::none};
  });
  const auto pass = [&] {
    if (!stream_.device().is_host()) return cuda::launch_decode(decodings_, true, stream_);
    for (std::size_t i = 0; i < decodings_.size(); ++i) {
      decodings_[i].fault =
          codec::decode(decodings_[i].code, stored_block(i), plain_block(i), true);
    }
  };
  const double seconds = seconds_of(pass, stream_);
  for (const codec::BlockDecoding& block : decodings_) {
    if (block.fault != codec::BlockFault::none) throw std::runtime_error{"a block has a fault"};
  }
  return seconds;
}

std::uint64_t Coder::stored_size() const {
  std::uint64_t size = 0;
  for (const codec::BlockEncoding& block : encodings_) {
    size += base::align_up(block.code.stored_size, codec::block_alignment);
  }
  return size;
}

std::span<std::byte> Coder::plain_block(std::size_t index) const {
  const auto rest = plain_.subspan(index * codec::block_size);
  return rest.first(std::min<std::size_t>(rest.size(), codec::block_size));
}

std::byte* Coder::stored_block(std::size_t index) {
  return &stored_.span()[index * codec::encoding_room];
}

}  // namespace headrace::benchmarks
