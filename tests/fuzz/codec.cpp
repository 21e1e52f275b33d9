// The weight codec. The input's first bytes choose a type and a size. The rest is tried as a stored
// block, as plain bytes, and as damage to the block that those give.

#include "codec/codec.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "codec/decoder.hpp"
#include "codec/encoder.hpp"
#include "codec/serial_threads.hpp"
#include "fuzz.hpp"

namespace headrace {
namespace {

using namespace codec;
using Bytes = std::vector<Byte>;

/// Requires that the library and the code that the kernels run agree. All memory has its exact
/// size, so that a sanitizer sees any access beyond it.
std::optional<Bytes> decoded(const Bytes& stored, BlockKind kind, unsigned plain_size) {
  const BlockCode code{.stored_size = static_cast<unsigned>(stored.size()), .kind = kind};
  Bytes plain(plain_size);
  const BlockFault fault = decode(code, reinterpret_cast<const std::byte*>(stored.data()),
                                  std::as_writable_bytes(std::span{plain}), false);
  Bytes portable(plain_size);
  DecoderMemory memory;
  const bool is_valid =
      decode_block<SerialThreads>(code, stored.data(), portable.data(), plain_size, memory);
  require(is_valid == (fault == BlockFault::none));
  if (!is_valid) return std::nullopt;
  require(plain == portable);
  return plain;
}

void round_trip_and_damage(const Bytes& plain, NumberLayout numbers, std::string_view damage) {
  static Bytes room(encoding_room);
  const auto plain_size = static_cast<unsigned>(plain.size());
  const BlockCode code =
      encode(std::as_bytes(std::span{plain}), numbers, reinterpret_cast<std::byte*>(room.data()));
  require(code.stored_size <= plain_size);
  Bytes stored{room.data(), room.data() + code.stored_size};
  require(decoded(stored, code.kind, plain_size) == plain);

  BlockEncoder<SerialThreads> encoder;
  const BlockCode portable = encode_block(plain.data(), plain_size, numbers, room.data(), encoder);
  require(portable.stored_size == code.stored_size && portable.kind == code.kind);
  require(std::equal(stored.begin(), stored.end(), room.begin()));

  // An offset may count from the end, where the tables are.
  const auto offset = static_cast<Byte>(damage[0]) | unsigned{static_cast<Byte>(damage[1])} << 8;
  const std::size_t distance = offset / 2 % stored.size();
  stored[offset % 2 == 0 ? distance : stored.size() - 1 - distance] ^= static_cast<Byte>(damage[2]);
  decoded(stored, code.kind, plain_size);
}

}  // namespace

void fuzz_codec(std::string_view input) {
  constexpr std::size_t choices = 7;
  if (input.size() <= choices) return;
  const auto choice = [&](std::size_t index) { return unsigned{static_cast<Byte>(input[index])}; };
  const NumberLayout numbers{.size = static_cast<Byte>(1U << (choice(0) % 4)),
                             .is_float = (choice(0) & 4U) != 0};
  // Most sizes are small, since they run faster. The largest have four segments.
  const unsigned size =
      ((choice(1) | choice(2) << 8 | (choice(3) & 1U) << 16) >> (choice(3) / 32)) + 1;
  const Bytes rest{input.begin() + choices, input.end()};
  decoded(rest, BlockKind::rans, size);

  Bytes plain(size - (size % numbers.size));
  if (plain.empty()) return;
  for (std::size_t done = 0; done < plain.size(); done += rest.size()) {
    std::copy_n(rest.data(), std::min(rest.size(), plain.size() - done), &plain[done]);
  }
  round_trip_and_damage(plain, numbers, input.substr(4));
}

}  // namespace headrace
