#include "arrays/blocks/block_cache.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <new>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/url.hpp"
#include "storage/local/open_file.hpp"
#include "storage/local/path.hpp"

namespace headrace::arrays {
namespace {

/// Each holds a file open.
constexpr std::size_t most_shards = 32;

/// What the codecs' headers may take.
constexpr std::uint64_t block_overhead = 512;

Error damaged_block(const storage::Source& file, std::string_view what, std::string_view flaw) {
  return Error{{.code = ErrorCode::bad_checksum,
                .operation = "read",
                .path = file.name(),
                .cause = fmt::format("{} is damaged: {}", what, flaw),
                .hint = "Get a new copy of the file"}};
}

Error changed_file(const storage::Source& file) {
  return Error{{.code = ErrorCode::file_changed,
                .operation = "read",
                .path = file.name(),
                .cause = "the file has changed since it was opened",
                .hint = "Open the array again when nothing is writing to it"}};
}

/// Undoes the codecs, from the last to the first. `bytes` lie in `memory` before and after, for
/// which the two buffers change places as needed.
std::span<std::byte> decode_all(std::span<const Codec> codecs, std::uint32_t skipped,
                                std::span<std::byte> bytes, Buffer& memory, Buffer& spare,
                                bool verifies) {
  for (std::size_t i = codecs.size(); i-- > 0;) {
    if (i < 32 && ((skipped >> i) & 1U) != 0) continue;
    if (codecs[i].is_checksum()) {
      bytes = strip_checksum(codecs[i], bytes, verifies);
    } else {
      bytes = decode(codecs[i], bytes, spare);
      std::swap(memory, spare);
    }
  }
  return bytes;
}

void fill_with(std::span<std::byte> bytes, std::string_view element) {
  std::memcpy(bytes.data(), element.data(), element.size());
  for (std::size_t filled = element.size(); filled < bytes.size(); filled *= 2) {
    std::memcpy(&bytes[filled], bytes.data(), std::min(filled, bytes.size() - filled));
  }
}

}  // namespace

BlockCache::Block::Block(BlockCache& cache) : cache_{&cache} {
  {
    const std::scoped_lock lock{cache.idle_mutex_};
    if (!cache.idle_.empty()) {
      memory_ = std::move(cache.idle_.back());
      cache.idle_.pop_back();
      return;
    }
  }
  memory_ = Buffer{cache.buffer_size_, Device::host()};
}

BlockCache::Block::~Block() {
  const std::scoped_lock lock{cache_->idle_mutex_};
  try {
    cache_->idle_.push_back(std::move(memory_));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the memory is freed instead.
  }
}

// A compressor may make its input larger, some deflaters by an eighth.
BlockCache::BlockCache(SharedFiles array, std::uint64_t bytes, bool verifies)
    : array_{std::move(array)},
      verifies_{verifies},
      buffer_size_{array_->largest_block() + (array_->largest_block() / 7) + block_overhead},
      shards_{most_shards},
      blocks_{std::max<std::uint64_t>(base::divide_up(bytes, array_->largest_block()), 1)} {}

std::shared_ptr<const BlockCache::Block> BlockCache::get(Key key, bool waits,
                                                         storage::ReadMode mode,
                                                         storage::IoContext& io) {
  return blocks_.get(key, waits, [&] { return load(key, mode, io); });
}

BlockCache::Stored BlockCache::open_block_file(const RowFile& array, const BlockFiles& files,
                                               const Shape& coordinates) {
  std::string name = files.prefix;
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    name.append(axis == 0 ? "" : files.separator).append(std::to_string(coordinates[axis]));
  }
  const auto url = base::parse_url(array.path.native());
  Stored file;
  try {
    file.source = storage::open_for_reading(url ? std::filesystem::path{url->beside(name).text()}
                                                : array.path.parent_path() / name);
    file.version = file.source->version();
    file.range = {0, file.version.size};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
  }
  // Otherwise an array that is gone would pass for unwritten, and a new one for the old.
  if (!url && !storage::leads_to(array.path, array.identity, array.version)) {
    throw changed_file(*array.source);
  }
  return file;
}

std::vector<storage::Range> BlockCache::read_index(const Stored& file,
                                                   const BlockFiles::Shards& shards,
                                                   storage::IoContext& io) const try {
  const std::size_t entries = tensors::count_bits(shards.blocks, 1).value_or(0);
  const auto checksums = std::ranges::count_if(shards.index_codecs, &Codec::is_checksum);
  const std::size_t size =
      (entries * sizeof(storage::Range)) + (4 * static_cast<std::size_t>(checksums));
  if (size > file.version.size) throw DecodingError{"the file is too short to hold it"};
  Buffer memory{size, Device::host()};
  Buffer spare{size, Device::host()};
  const storage::Segment segment{shards.is_index_first ? 0 : file.version.size - size,
                                 memory.data(), size};
  file.source->read({&segment, 1}, storage::ReadMode::cached, io);
  const std::span decoded = decode_all(shards.index_codecs, 0, memory, memory, spare, verifies_);
  std::vector<storage::Range> index(entries);
  const std::span wanted = std::as_writable_bytes(std::span{index});
  if (decoded.size() != wanted.size()) throw DecodingError{"it has the wrong size"};
  std::ranges::copy(decoded, wanted.begin());
  return index;
} catch (const DecodingError& error) {
  throw damaged_block(*file.source, "the shard's index", error.what());
}

BlockCache::Stored BlockCache::locate_in_shard(Key key, const BlockFiles& files,
                                               storage::IoContext& io) {
  const RowFile& array = array_->files()[key.first];
  const BlockFiles::Shards& shards = files.shards.value();
  Shape coordinates = array.grid->coordinates_of(key.second);
  std::uint64_t place = 0;
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    place = (place * shards.blocks[axis]) + (coordinates[axis] % shards.blocks[axis]);
    coordinates[axis] /= shards.blocks[axis];
  }
  const auto shard = shards_.get({key.first, coordinates}, true, [&] {
    auto opened = std::make_shared<Shard>(Shard{open_block_file(array, files, coordinates)});
    if (opened->file.source) opened->index = read_index(opened->file, shards, io);
    return opened;
  });
  constexpr std::uint64_t absent = std::numeric_limits<std::uint64_t>::max();
  if (!shard->file.source || shard->index[place] == storage::Range{absent, absent}) return {};
  return {shard->file.source, shard->file.version, shard->index[place]};
}

BlockCache::Stored BlockCache::locate(Key key, storage::IoContext& io) {
  const RowFile& array = array_->files()[key.first];
  const auto& where = array.grid->layout().storage;
  if (const auto* const files = std::get_if<BlockFiles>(&where)) {
    if (files->shards) return locate_in_shard(key, *files, io);
    return open_block_file(array, *files, array.grid->coordinates_of(key.second));
  }
  const auto* const table = std::get_if<BlockTable>(&where);
  if (table == nullptr) return {};
  const auto entry =
      std::ranges::lower_bound(table->entries, key.second, {}, &BlockTable::Entry::block);
  if (entry == table->entries.end() || entry->block != key.second) return {};
  return {array.source, array.version, entry->range, entry->skipped_codecs};
}

std::shared_ptr<const BlockCache::Block> BlockCache::load(Key key, storage::ReadMode mode,
                                                          storage::IoContext& io) {
  const BlockGrid& grid = *array_->files()[key.first].grid;
  const auto [source, version, range, skipped_codecs] = locate(key, io);
  auto block = std::make_shared<Block>(*this);
  if (!source) {
    const auto* const held = std::get_if<InlineBlock>(&grid.layout().storage);
    block->bytes_ = block->memory_.span().first(grid.block_bytes());
    fill_with(block->bytes_, held != nullptr ? held->bytes : grid.layout().fill);
    return block;
  }
  try {
    if (range.length == 0 || range.length > buffer_size_ || range.length > version.size ||
        range.offset > version.size - range.length) {
      throw DecodingError{fmt::format("it cannot have {} bytes at {}", range.length, range.offset)};
    }
    const storage::Segment segment{range.offset, block->memory_.data(), range.length};
    if (mode == storage::ReadMode::fill_cache && source->is_cached({&segment, 1})) {
      mode = storage::ReadMode::cached;
    }
    source->read({&segment, 1}, mode, io);
    if (source->version() != version) throw changed_file(*source);
    Block spare{*this};
    block->bytes_ = decode_all(grid.layout().codecs, skipped_codecs, {segment.memory, range.length},
                               block->memory_, spare.memory_, verifies_);
    if (block->bytes_.size() == grid.block_bytes()) return block;
    throw DecodingError{
        fmt::format("it decodes to {} bytes, not {}", block->bytes_.size(), grid.block_bytes())};
  } catch (const DecodingError& error) {
    const std::string coordinates = tensors::format_shape(grid.coordinates_of(key.second));
    throw damaged_block(*source, "the chunk " + coordinates, error.what());
  }
}

}  // namespace headrace::arrays
