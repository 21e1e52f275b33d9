#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

// The standard codecs of Zarr and HDF5, on the host. zstd and Blosc are loaded at run time.
namespace headrace::arrays {

/// One stage of a block's encoding.
struct Codec {
  enum class Kind {
    swap,     ///< Each number has its most significant byte first.
    shuffle,  ///< The first bytes of all elements come first, then the second ones, and so on.
    deflate,  ///< With zlib's wrapper or with gzip's.
    zstd,
    blosc,
    crc32,
    crc32c,
    adler32,
    fletcher32,
  };

  Kind kind{};
  std::uint32_t width = 1;  ///< The bytes in a number for `swap`, and in an element for `shuffle`.
  bool is_first = false;    ///< Whether a checksum precedes its bytes, instead of following them.

  [[nodiscard]] bool is_checksum() const noexcept { return kind >= Kind::crc32; }
};

/// Says why bytes cannot be decoded. Whoever knows their file makes an `Error` of it.
class DecodingError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws `unsupported` if the codec's library is missing, or its `width` cannot be.
void require_usable(const Codec& codec);

/// Undoes a codec that is no checksum, and gives the start of `room` that it has filled.
[[nodiscard]] std::span<std::byte> decode(const Codec& codec, std::span<const std::byte> encoded,
                                          std::span<std::byte> room);

/// Gives the bytes without their checksum. With `verifies`, it throws if that is wrong.
[[nodiscard]] std::span<std::byte> strip_checksum(const Codec& codec, std::span<std::byte> encoded,
                                                  bool verifies);

}  // namespace headrace::arrays
