#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <headrace/buffer.hpp>

#include "arrays/array_files.hpp"
#include "arrays/blocks/block_grid.hpp"
#include "arrays/blocks/lru_cache.hpp"

namespace headrace::arrays {

/// Finds, reads and decodes the blocks of an array, and keeps those that were used last. Threads
/// may share one.
class BlockCache {
 public:
  /// A file of the array, and a block's number in it.
  using Key = std::pair<std::size_t, std::uint64_t>;

  /// A decoded block. It must not outlive the cache, to which its memory returns.
  class Block {
   public:
    explicit Block(BlockCache& cache);
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    [[nodiscard]] const std::byte* data() const noexcept { return bytes_.data(); }

   private:
    friend BlockCache;

    BlockCache* cache_;
    Buffer memory_;
    std::span<std::byte> bytes_;
  };

  /// It keeps about `bytes` of decoded blocks. Each thread that decodes takes two blocks more.
  BlockCache(SharedFiles array, std::uint64_t bytes, bool verifies);

  /// Null if another thread is decoding the block, unless this one `waits`. Throws `bad_checksum`
  /// for a block that is damaged.
  [[nodiscard]] std::shared_ptr<const Block> get(Key key, bool waits, storage::ReadMode mode,
                                                 storage::IoContext& io);

 private:
  /// Where a block's encoded bytes are.
  struct Stored {
    std::shared_ptr<storage::Source> source{};  ///< Null if the block was never written.
    storage::Version version{};
    storage::Range range{};
    std::uint32_t skipped_codecs = 0;
  };

  struct Shard {
    Stored file{};
    std::vector<storage::Range> index{};
  };

  [[nodiscard]] Stored locate(Key key, storage::IoContext& io);
  [[nodiscard]] Stored locate_in_shard(Key key, const BlockFiles& files, storage::IoContext& io);
  [[nodiscard]] static Stored open_block_file(const RowFile& array, const BlockFiles& files,
                                              const Shape& coordinates);
  [[nodiscard]] std::vector<storage::Range> read_index(const Stored& file,
                                                       const BlockFiles::Shards& shards,
                                                       storage::IoContext& io) const;
  [[nodiscard]] std::shared_ptr<const Block> load(Key key, storage::ReadMode mode,
                                                  storage::IoContext& io);

  SharedFiles array_;
  bool verifies_;
  std::size_t buffer_size_;
  std::mutex idle_mutex_;
  std::vector<Buffer> idle_;  // Reused, since new pages would cost more than decoding into them.
  LruCache<std::pair<std::size_t, Shape>, Shard> shards_;
  LruCache<Key, Block> blocks_;  // Last, since its blocks return their memory to `idle_`.
};

}  // namespace headrace::arrays
