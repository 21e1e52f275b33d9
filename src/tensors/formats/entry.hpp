#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/tensor.hpp>

#include "codec/block.hpp"

// What the formats have in common. Their parsers and writers do no I/O.
namespace headrace::tensors {

inline constexpr std::size_t max_rank = 64;

/// Where a deflate stream's bytes are to be found.
struct Deflated {
  std::uint64_t compressed_size = 0;
  std::uint64_t skipped = 0;  ///< The inflated bytes that come before the tensor's.
};

/// One block of a compressed tensor. With its padding, it lies within the file.
struct StoredBlock {
  std::uint64_t offset = 0;
  codec::BlockCode code{};
};

/// A tensor's blocks. Copies share them, since a large tensor has millions.
class BlockList {
 public:
  BlockList() = default;
  explicit BlockList(std::vector<StoredBlock> blocks)
      : blocks_{std::make_shared<const std::vector<StoredBlock>>(std::move(blocks))} {}

  [[nodiscard]] std::size_t size() const noexcept { return blocks_ ? blocks_->size() : 0; }
  [[nodiscard]] bool empty() const noexcept { return size() == 0; }
  [[nodiscard]] const StoredBlock* begin() const noexcept {
    return blocks_ ? blocks_->data() : nullptr;
  }
  [[nodiscard]] const StoredBlock* end() const noexcept { return begin() + size(); }
  [[nodiscard]] const StoredBlock& operator[](std::size_t i) const { return (*blocks_)[i]; }

 private:
  std::shared_ptr<const std::vector<StoredBlock>> blocks_;
};

/// How a tensor's bytes are stored, where that is not simply C order.
struct Encoding {
  bool is_fortran_order = false;
  bool is_big_endian = false;
  std::uint32_t checksum = 0;  ///< If `TensorInfo::has_checksum`.
  std::optional<Deflated> deflated{};
  /// For a view that is not in C order: in elements, one for each axis. They may leave gaps, or
  /// take an element many times, so its bytes in the file need not number `TensorInfo::bytes`.
  std::vector<std::uint64_t> strides{};
  /// For a compressed tensor: one for each `codec::block_size` of its bytes, which are in C order.
  BlockList blocks{};
  std::optional<codec::BlockKind> unknown_kind{};  ///< Of one of those, from a later version.
};

struct Entry {
  TensorInfo info{};
  Encoding encoding{};
};

/// A name that a model lists, and under which nothing can be loaded.
struct Omission {
  std::string name;
  ErrorDetails reason;
  bool is_array = true;  ///< False for a member of an archive that holds something else.
};

/// Bytes of a file that are not a tensor's.
struct Frame {
  std::uint64_t offset = 0;
  std::string bytes{};
};

/// Fills the bytes of each frame from its offset. It is asked only for what lies within the file,
/// and for many places at once where that can be, since each call may take a round trip.
using Fetch = std::function<void(std::span<Frame> frames)>;

[[nodiscard]] std::string fetch_one(const Fetch& fetch, std::uint64_t offset, std::size_t size);

/// A file that is to be written.
struct Layout {
  std::vector<std::uint64_t> offsets;  ///< Of each tensor.
  /// Gives the rest of the file, once the tensors' checksums are known.
  std::function<std::vector<Frame>(std::span<const std::uint32_t>)> frames;
};

/// The bits in a tensor. Nothing if they would pass 2^63, empty axes aside.
[[nodiscard]] std::optional<std::uint64_t> count_bits(const Shape& shape,
                                                      std::uint64_t item_bits) noexcept;

/// "[2, 3]".
[[nodiscard]] std::string format_shape(const Shape& shape);

/// Quoted, and cut short if it is absurdly long.
[[nodiscard]] std::string quote_name(std::string_view name);

/// For a flaw that may be damage, or the mistake of whoever wrote the file.
inline constexpr const char* malformed_hint =
    "Correct that, or the program that wrote the file. If it loaded before, get a new copy";

[[nodiscard]] Error format_error(std::string_view path, std::string cause,
                                 std::string hint = malformed_hint);

/// For a file of `size` bytes in which `what` reaches to `end`.
[[nodiscard]] Error cut_short(std::string_view path, std::uint64_t size, std::string_view what,
                              std::uint64_t end);

[[nodiscard]] Error save_refusal(std::string_view path, std::string cause, std::string hint,
                                 ErrorCode code = ErrorCode::invalid_argument);

/// The little-endian number of `size` bytes at `offset`, which must lie within `bytes`.
[[nodiscard]] std::uint64_t little_endian_at(std::string_view bytes, std::size_t offset,
                                             std::size_t size);
void append_little_endian(std::string& bytes, std::uint64_t value, std::size_t size);

}  // namespace headrace::tensors
