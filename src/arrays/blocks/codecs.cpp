#include "arrays/blocks/codecs.hpp"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <new>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/crc.hpp"
#include "base/per_process.hpp"
#include "base/shared_library.hpp"
#include "tensors/load/host_conversion.hpp"

namespace headrace::arrays {
namespace {

using Bytes = std::span<const std::byte>;
using Room = std::span<std::byte>;

struct Zstd {
  base::WantedLibrary wanted{"zstd", {"libzstd.so.1"}, "apt-get install libzstd1"};
  std::filesystem::path path = base::find_library(wanted);
  base::SharedLibrary library{path.c_str()};

  std::size_t (*decompress)(void*, std::size_t, const void*,
                            std::size_t) = library.required("ZSTD_decompress");
  unsigned (*is_error)(std::size_t) = library.required("ZSTD_isError");
  const char* (*error_name)(std::size_t) = library.required("ZSTD_getErrorName");
};

struct Blosc {
  base::WantedLibrary wanted{"Blosc", {"libblosc.so.1"}, "apt-get install libblosc1"};
  std::filesystem::path path = base::find_library(wanted);
  base::SharedLibrary library{path.c_str()};

  int (*validate)(const void*, std::size_t,
                  std::size_t*) = library.required("blosc_cbuffer_validate");
  int (*decompress)(const void*, void*, std::size_t,
                    int) = library.required("blosc_decompress_ctx");
};

template <typename Table>
const Table& loaded() {
  static const auto* const table = new base::Lazy<Table>;  // Workers outlive statics.
  const Table& functions = table->get([] { return Table{}; });
  base::require_complete(functions.library, functions.wanted, functions.path);
  return functions;
}

std::size_t decode_zstd(Bytes encoded, Room room) {
  const auto& zstd = loaded<Zstd>();
  const std::size_t size =
      zstd.decompress(room.data(), room.size(), encoded.data(), encoded.size());
  if (zstd.is_error(size) == 0) return size;
  throw DecodingError{fmt::format("zstd cannot decode it ({})", zstd.error_name(size))};
}

std::size_t decode_blosc(Bytes encoded, Room room) {
  const auto& blosc = loaded<Blosc>();
  // The decoder takes the sizes from the header, and would otherwise read past the end.
  std::size_t size = 0;
  if (blosc.validate(encoded.data(), encoded.size(), &size) != 0) {
    throw DecodingError{"its Blosc header is wrong"};
  }
  const int result = blosc.decompress(encoded.data(), room.data(), room.size(), 1);
  if (result > 0) return static_cast<std::size_t>(result);
  throw DecodingError{fmt::format("Blosc cannot decode it (error {})", result)};
}

std::size_t decode_deflate(Bytes encoded, Room room) {
  constexpr int either_wrapper = 32;
  z_stream stream{};
  if (::inflateInit2(&stream, MAX_WBITS + either_wrapper) != Z_OK) throw std::bad_alloc{};
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<std::byte*>(encoded.data()));
  stream.avail_in = static_cast<uInt>(encoded.size());
  stream.next_out = reinterpret_cast<Bytef*>(room.data());
  stream.avail_out = static_cast<uInt>(room.size());
  const int result = ::inflate(&stream, Z_FINISH);
  const char* const flaw = stream.msg != nullptr ? stream.msg : "it ends early, or is too long";
  ::inflateEnd(&stream);
  if (result == Z_STREAM_END) return stream.total_out;
  if (result == Z_MEM_ERROR) throw std::bad_alloc{};
  throw DecodingError{fmt::format("zlib cannot decode it ({})", flaw)};
}

/// With its width known, the loop is vectorised.
[[gnu::always_inline]] inline void unshuffle(const std::byte* __restrict from,
                                             std::byte* __restrict to, std::size_t count,
                                             std::size_t width) {
  for (std::size_t element = 0; element < count; ++element) {
    for (std::size_t byte = 0; byte < width; ++byte) {
      to[(element * width) + byte] = from[(byte * count) + element];
    }
  }
}

/// Bytes after the last whole element are stored as they are.
std::size_t rearrange(const Codec& codec, Bytes encoded, Room room) {
  const std::size_t count = encoded.size() / codec.width;
  const Bytes whole = encoded.first(count * codec.width);
  std::ranges::copy(encoded.subspan(whole.size()), room.data() + whole.size());
  if (codec.kind == Codec::Kind::swap) {
    using enum cuda::Number;
    const cuda::Number number = codec.width == 2 ? uint16 : codec.width == 4 ? uint32 : uint64;
    tensors::convert_on_host({number, number, true}, whole, 0, room.data(), {});
    return encoded.size();
  }
  switch (codec.width) {
    case 2: unshuffle(whole.data(), room.data(), count, 2); break;
    case 4: unshuffle(whole.data(), room.data(), count, 4); break;
    case 8: unshuffle(whole.data(), room.data(), count, 8); break;
    default: unshuffle(whole.data(), room.data(), count, codec.width);
  }
  return encoded.size();
}

/// As HDF5 has it: over big-endian pairs of bytes, and with 65535 for a multiple of that but 0.
std::uint32_t fletcher32(Bytes bytes) {
  constexpr std::size_t stretch = 1 << 20;  // The sums cannot overflow within it.
  const auto reduced = [](std::uint64_t sum) { return sum == 0 ? 0 : ((sum - 1) % 65535) + 1; };
  std::uint64_t low = 0;
  std::uint64_t high = 0;
  for (std::size_t at = 0; at < bytes.size();) {
    for (const std::size_t end = std::min(at + stretch, bytes.size()); at < end; at += 2) {
      const std::byte second = at + 1 < end ? bytes[at + 1] : std::byte{};
      low += (std::to_integer<std::uint64_t>(bytes[at]) << 8U) | std::to_integer<unsigned>(second);
      high += low;
    }
    low = reduced(low);
    high = reduced(high);
  }
  return static_cast<std::uint32_t>((high << 16U) | low);
}

std::uint32_t checksum_of(Codec::Kind kind, Bytes bytes) {
  using base::crc::Polynomial;
  const auto* const data = reinterpret_cast<const Bytef*>(bytes.data());
  switch (kind) {
    case Codec::Kind::crc32: return static_cast<std::uint32_t>(::crc32_z(0, data, bytes.size()));
    case Codec::Kind::crc32c: return base::crc::checksum(Polynomial::castagnoli, bytes);
    case Codec::Kind::adler32:
      return static_cast<std::uint32_t>(::adler32_z(1, data, bytes.size()));
    default: return fletcher32(bytes);
  }
}

}  // namespace

void require_usable(const Codec& codec) {
  if (codec.kind == Codec::Kind::zstd) loaded<Zstd>();
  if (codec.kind == Codec::Kind::blosc) loaded<Blosc>();
  const bool is_number = codec.width == 2 || codec.width == 4 || codec.width == 8;
  if (codec.kind == Codec::Kind::swap ? is_number : codec.width > 0) return;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = "decode",
               .cause = fmt::format("a codec cannot work on units of {} bytes", codec.width)}};
}

std::span<std::byte> decode(const Codec& codec, Bytes encoded, Room room) {
  switch (codec.kind) {
    case Codec::Kind::deflate: return room.first(decode_deflate(encoded, room));
    case Codec::Kind::zstd: return room.first(decode_zstd(encoded, room));
    case Codec::Kind::blosc: return room.first(decode_blosc(encoded, room));
    default: return room.first(rearrange(codec, encoded, room));
  }
}

std::span<std::byte> strip_checksum(const Codec& codec, Room encoded, bool verifies) {
  std::uint32_t stored = 0;
  if (encoded.size() < sizeof stored) throw DecodingError{"it is too short to have its checksum"};
  const std::size_t size = encoded.size() - sizeof stored;
  const Room bytes = codec.is_first ? encoded.last(size) : encoded.first(size);
  std::memcpy(&stored, &encoded[codec.is_first ? 0 : size], sizeof stored);
  const std::uint32_t found = verifies ? checksum_of(codec.kind, bytes) : stored;
  if (found == stored) return bytes;
  throw DecodingError{fmt::format("its checksum is {:08x}, but {:08x} was stored", found, stored)};
}

}  // namespace headrace::arrays
