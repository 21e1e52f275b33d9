#include "tensors/formats/hrz/container.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "tensors/dtype_table.hpp"

namespace headrace::tensors::hrz {
namespace {

static_assert(std::endian::native == std::endian::little, "The records are copied as they are");

constexpr std::uint32_t current_version = 1;
constexpr auto castagnoli = base::crc::Polynomial::castagnoli;

/// What a file starts with. The safetensors header follows, and then the table.
struct Preamble {
  std::array<char, signature.size()> start{};
  std::uint32_t version = current_version;
  std::uint32_t checksum = 0;  ///< Of the rest of the front.
  std::uint64_t block_count = 0;
  std::uint64_t original_size = 0;
};

struct TableEntry {
  std::uint64_t offset = 0;
  std::uint32_t size_and_kind = 0;  ///< The kind is the top byte.
  std::uint32_t checksum = 0;
};

static_assert(sizeof(Preamble) == 32 && sizeof(TableEntry) == codec::block_alignment);

constexpr unsigned size_bits = 24;

template <typename Record>
Record record_at(std::string_view bytes, std::size_t offset) {
  Record record;
  std::memcpy(static_cast<void*>(&record), bytes.data() + offset, sizeof record);
  return record;
}

template <typename Record>
void put_record(std::string& bytes, std::size_t offset, const Record& record) {
  std::memcpy(bytes.data() + offset, &record, sizeof record);
}

std::uint64_t table_offset(std::uint64_t header_size) {
  return base::align_up(sizeof(Preamble) + header_size, codec::block_alignment);
}

std::uint64_t count_all_blocks(std::span<const TensorInfo> tensors) {
  std::uint64_t count = 0;
  for (const TensorInfo& tensor : tensors) count += count_blocks(tensor.bytes);
  return count;
}

std::uint32_t checksum_of_front(std::string_view front) {
  const std::string_view covered = front.substr(offsetof(Preamble, block_count));
  return base::crc::checksum(castagnoli, std::as_bytes(std::span{covered}));
}

/// For each byte of a checksum and each of its values: that byte's share, advanced past one block.
/// With these, a model's listing takes four lookups for each block.
constexpr auto past_block = [] {
  constexpr unsigned factor = base::crc::factor_for(castagnoli, codec::block_size);
  std::array<std::array<std::uint32_t, 256>, 4> tables{};
  for (unsigned byte = 0; byte < tables.size(); ++byte) {
    for (unsigned value = 0; value < 256; ++value) {
      tables[byte][value] = base::crc::multiply(castagnoli, value << (8 * byte), factor);
    }
  }
  return tables;
}();

Error damage(std::string_view path, std::string cause) {
  return Error{{.code = ErrorCode::bad_checksum,
                .operation = "load",
                .path = std::string{path},
                .cause = std::move(cause),
                .hint = "Get a new copy of the file"}};
}

/// A front that agrees with its checksum.
struct Front {
  Preamble preamble;
  std::size_t header_size = 0;
  std::string bytes;

  [[nodiscard]] std::string_view header() const {
    return std::string_view{bytes}.substr(sizeof(Preamble), header_size);
  }
};

Front fetch_front(const Fetch& fetch, std::uint64_t file_size, std::string_view path) {
  constexpr std::size_t start_size = sizeof(Preamble) + safetensors::length_size;
  if (file_size < start_size) throw cut_short(path, file_size, "any header", start_size);
  const std::string start = fetch_one(fetch, 0, start_size);
  if (!recognises(start)) throw format_error(path, "it is no .hrz file");
  const auto preamble = record_at<Preamble>(start, 0);
  if (preamble.version != current_version) {
    throw format_error(path,
                       fmt::format("it is an .hrz file of version {}, and this Headrace reads {}",
                                   preamble.version, current_version),
                       "Upgrade Headrace");
  }
  if (preamble.block_count > max_blocks) {
    throw format_error(path, fmt::format("its table is too large: {} blocks, with a limit of {}",
                                         preamble.block_count, max_blocks));
  }
  // The table's end is compared with the file's below, and it lies past the header's.
  const std::uint64_t header_size =
      safetensors::length_size +
      safetensors::header_size(start.substr(sizeof(Preamble)), file_size, path);
  const std::uint64_t size = table_offset(header_size) + preamble.block_count * sizeof(TableEntry);
  if (size > file_size) throw cut_short(path, file_size, "its table of blocks", size);
  Front front{preamble, header_size, fetch_one(fetch, 0, size)};
  if (!front.bytes.starts_with(start) || checksum_of_front(front.bytes) != preamble.checksum) {
    throw damage(path, "its header is damaged: it does not agree with its stored checksum");
  }
  return front;
}

/// The entries have the offsets of the original file.
safetensors::Header parse_original(const Front& front, std::string_view path) {
  return safetensors::parse(front.header().substr(safetensors::length_size),
                            front.preamble.original_size, path);
}

/// Hands the table's blocks to the tensors, in turn.
class TableReader {
 public:
  TableReader(const Front& front, std::uint64_t file_size, std::string_view path)
      : front_{front.bytes},
        next_{table_offset(front.header_size)},
        end_of_blocks_{front.bytes.size()},
        file_size_{file_size},
        path_{path} {}

  void give_blocks(Entry& entry) {
    auto& [info, encoding] = entry;
    const std::uint64_t count = count_blocks(info.bytes);
    if (count > (front_.size() - next_) / sizeof(TableEntry)) {
      throw format_error(
          path_, fmt::format("its table lacks blocks of the tensor {}", quote_name(info.name)));
    }
    std::uint64_t stored_bytes = 0;
    std::vector<StoredBlock> blocks;
    blocks.reserve(count);
    for (std::uint64_t number = 0; number < count; ++number) {
      const StoredBlock& block = blocks.emplace_back(next_block());
      check(block, info, number);
      if (block.code.kind > codec::BlockKind::rans) encoding.unknown_kind = block.code.kind;
      stored_bytes += padded_size(block.code);
      end_of_blocks_ = std::max(end_of_blocks_, block.offset + padded_size(block.code));
    }
    const std::uint32_t checksum = checksum_of(blocks, info.bytes);
    if (info.has_checksum && checksum != encoding.checksum) {
      throw damage(path_, fmt::format("the blocks of the tensor {} do not have the checksum that "
                                      "its header gives it",
                                      quote_name(info.name)));
    }
    encoding.checksum = checksum;
    info.has_checksum = true;
    info.compressed_bytes = stored_bytes;
    info.offset = count == 0 ? front_.size() : blocks.front().offset;
    if (count > 0) encoding.blocks = BlockList{std::move(blocks)};
  }

  void finish() const {
    if (next_ < front_.size()) {
      throw format_error(path_, fmt::format("its table has {} blocks that belong to no tensor",
                                            (front_.size() - next_) / sizeof(TableEntry)));
    }
    if (end_of_blocks_ < file_size_) {
      throw format_error(path_, fmt::format("it has {} trailing bytes that belong to no tensor",
                                            file_size_ - end_of_blocks_));
    }
  }

 private:
  StoredBlock next_block() {
    const auto entry = record_at<TableEntry>(front_, next_);
    next_ += sizeof entry;
    return {entry.offset,
            {.stored_size = entry.size_and_kind & ((1U << size_bits) - 1),
             .checksum = entry.checksum,
             .kind = static_cast<codec::BlockKind>(entry.size_and_kind >> size_bits)}};
  }

  void check(const StoredBlock& block, const TensorInfo& tensor, std::uint64_t number) const {
    const auto subject = [&] {
      return fmt::format("block {} of the tensor {}", number, quote_name(tensor.name));
    };
    const std::uint64_t plain_size =
        std::min<std::uint64_t>(codec::block_size, tensor.bytes - number * codec::block_size);
    const std::uint64_t least = block.code.kind == codec::BlockKind::raw ? plain_size : 1;
    if (block.code.stored_size < least || block.code.stored_size > plain_size) {
      throw format_error(path_, fmt::format("{} cannot hold its {} bytes in {}", subject(),
                                            plain_size, block.code.stored_size));
    }
    if (block.offset % codec::block_alignment != 0 || block.offset < front_.size() ||
        block.offset >> 62 != 0) {
      throw format_error(path_, fmt::format("{} cannot start at {}", subject(), block.offset));
    }
    const std::uint64_t end = block.offset + padded_size(block.code);
    if (end > file_size_) throw cut_short(path_, file_size_, subject(), end);
  }

  std::string_view front_;
  std::size_t next_;
  std::uint64_t end_of_blocks_;
  std::uint64_t file_size_;
  std::string_view path_;
};

}  // namespace

codec::NumberLayout number_layout_of(DType type) noexcept {
  const Family family = family_of(type);
  const unsigned size = bits_of(type) / (family == Family::complex ? 16 : 8);
  if (family == Family::none || size > 8) return {};
  // This type is an exponent alone.
  const bool has_sign = type != DType::float8_e8m0fnu;
  return {static_cast<unsigned char>(size), family != Family::integer && has_sign};
}

std::uint32_t checksum_of(std::span<const StoredBlock> blocks,
                          std::uint64_t tensor_bytes) noexcept {
  if (blocks.empty()) return 0;
  // The inversions of two checksums cancel, so checksums combine as remainders do.
  std::uint32_t sum = 0;
  for (const StoredBlock& block : blocks.first(blocks.size() - 1)) {
    sum = past_block[0][sum & 0xffU] ^ past_block[1][sum >> 8 & 0xffU] ^
          past_block[2][sum >> 16 & 0xffU] ^ past_block[3][sum >> 24] ^ block.code.checksum;
  }
  const std::uint64_t last_size = tensor_bytes - (blocks.size() - 1) * codec::block_size;
  if (sum != 0) sum = base::crc::advance(castagnoli, sum, last_size);
  return sum ^ blocks.back().code.checksum;
}

std::uint64_t front_size(std::uint64_t header_size, std::span<const TensorInfo> tensors,
                         std::string_view path) {
  const std::uint64_t count = count_all_blocks(tensors);
  if (count > max_blocks) {
    throw save_refusal(
        path, fmt::format("it would have {} blocks, where readers accept {}", count, max_blocks),
        "Save to a folder with a smaller max_shard_size");
  }
  return table_offset(header_size) + count * sizeof(TableEntry);
}

std::string format_front(std::string_view header, std::span<const TensorInfo> tensors,
                         std::span<const std::vector<StoredBlock>> blocks) {
  std::string front(table_offset(header.size()), '\0');
  front.replace(sizeof(Preamble), header.size(), header);
  for (const std::vector<StoredBlock>& of_tensor : blocks) {
    std::size_t next = front.size();
    front.resize(next + of_tensor.size() * sizeof(TableEntry));
    for (const auto& [offset, code] : of_tensor) {
      const unsigned kind = static_cast<unsigned>(code.kind) << size_bits;
      put_record(front, next, TableEntry{offset, code.stored_size | kind, code.checksum});
      next += sizeof(TableEntry);
    }
  }
  Preamble preamble{.block_count = count_all_blocks(tensors), .original_size = header.size()};
  std::ranges::copy(signature, preamble.start.begin());
  for (const TensorInfo& tensor : tensors) preamble.original_size += tensor.bytes;
  put_record(front, 0, preamble);
  put_record(front, offsetof(Preamble, checksum), checksum_of_front(front));
  return front;
}

bool recognises(std::string_view start) { return start.starts_with(signature); }

safetensors::Header parse(const Fetch& fetch, std::uint64_t file_size, std::string_view path) {
  const Front front = fetch_front(fetch, file_size, path);
  safetensors::Header header = parse_original(front, path);
  TableReader table{front, file_size, path};
  for (Entry& entry : header.entries) table.give_blocks(entry);
  table.finish();
  return header;
}

Original original_of(const Fetch& fetch, std::uint64_t file_size, std::string_view path) {
  const Front front = fetch_front(fetch, file_size, path);
  Original original{std::string{front.header()}, front.preamble.original_size, {}};
  for (const Entry& entry : parse_original(front, path).entries) {
    original.offsets.push_back(entry.info.offset);
  }
  return original;
}

void require_decodable(const TensorInfo& tensor, const Encoding& encoding, std::string_view path) {
  if (!encoding.unknown_kind) return;
  throw Error{
      {.code = ErrorCode::unsupported,
       .operation = "load",
       .path = std::string{path},
       .cause = fmt::format("the tensor {} has a block of kind {}, which this Headrace "
                            "cannot decode",
                            quote_name(tensor.name), static_cast<unsigned>(*encoding.unknown_kind)),
       .hint = "Upgrade Headrace"}};
}

}  // namespace headrace::tensors::hrz
