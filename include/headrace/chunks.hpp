#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/array.hpp>
#include <headrace/buffer.hpp>
#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

/// A row is one index of the first axis. Rows are numbered through all the files.
struct ChunkOptions {
  /// The most bytes in a chunk. Rows are never split, so a chunk is larger if it must be to hold
  /// one new row. Overlapping rows count towards it.
  std::uint64_t size = std::uint64_t{256} << 20;
  Device device{};
  /// In place of `device`: the chunks go to these in turn, and `read_ahead` holds for each.
  std::vector<Device> devices{};
  /// The tensor to read, if the files hold several.
  std::optional<std::string> name{};
  /// What to cast to on the way. For raw bytes it is the type that they have, by default `uint8`.
  /// For a void array of NumPy's it is also the type that it has, such as bfloat16.
  std::optional<DType> dtype{};

  /// The rows to read. `stop` may lie past the end.
  std::uint64_t start = 0;
  std::optional<std::uint64_t> stop{};
  /// Each chunk begins with this many of the last rows of the one before.
  std::uint64_t overlap = 0;

  /// Takes the files as raw bytes. By default they are, unless there is a `name`, a path is a
  /// folder or has a model's suffix, or the content is of a known format. A format that Headrace
  /// cannot read, such as HDF5, is then refused. With true, a header counts as data.
  std::optional<bool> raw{};
  /// For raw bytes: the shape of a row, where in each file the first one starts, and whether each
  /// number has its most significant byte first.
  Shape row_shape{};
  std::uint64_t offset = 0;
  bool is_big_endian = false;

  /// The most bytes to read ahead. It is rounded down to whole chunks, from one to eight. The
  /// default is two chunks.
  std::optional<std::uint64_t> read_ahead{};
  /// Where the chunks are used, by default the device's default stream. Each read starts after its
  /// earlier work, so a chunk may be dropped as soon as the work on it is queued there. It must
  /// outlive the calls to `next`. Keep a chunk until its work on any other stream is done.
  std::optional<StreamView> stream{};
  /// In place of `stream`: one for each of `devices`.
  std::vector<StreamView> streams{};
  /// As in `TransferOptions`.
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  /// Checks the stored checksum of each tensor whose rows are all read. For a damaged one, `next`
  /// throws `bad_checksum` in place of its last chunk, or sooner. The chunks' `verified_bytes` add
  /// up to the tensors that were checked. Of an .hrz file, each chunk is checked by itself.
  bool verify = true;
  Casting casting = Casting::checked;

  /// In place of `size`: each chunk but the last has just this many rows, the overlap included.
  std::optional<std::uint64_t> rows{};
};

/// Consecutive rows: dense, in C order and little-endian. It owns its memory, and may outlive its
/// stream.
struct Chunk {
  Buffer memory{};
  std::uint64_t first_row = 0;
  Shape shape{};    ///< The first axis counts its rows.
  Report report{};  ///< Of its read.
};

/// Reads ahead of its consumer. Its destructor cancels those reads. For one thread at a time. A
/// moved-from stream may only be assigned to or destroyed.
class HEADRACE_API ChunkStream {
 public:
  /// Incrementing it frees the current chunk, unless that has been moved from.
  class Iterator {
   public:
    using value_type = Chunk;
    using difference_type = std::ptrdiff_t;

    Chunk& operator*() const noexcept { return *chunk_; }
    Chunk* operator->() const noexcept { return &*chunk_; }
    Iterator& operator++();
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const noexcept { return !chunk_; }

   private:
    friend ChunkStream;
    explicit Iterator(ChunkStream& stream) : stream_{&stream}, chunk_{stream.next()} {}

    ChunkStream* stream_;
    mutable std::optional<Chunk> chunk_;
  };

  ChunkStream(ChunkStream&& other) noexcept;
  ChunkStream& operator=(ChunkStream&& other) noexcept;
  ~ChunkStream();

  /// The type, shape and size of all the files' rows together, as they arrive.
  [[nodiscard]] const TensorInfo& array() const noexcept;

  /// Waits until the next chunk is complete. Nothing after the last. A chunk that fails is never
  /// skipped: the next call fails too, or gives it.
  [[nodiscard]] std::optional<Chunk> next();

  [[nodiscard]] Iterator begin() { return Iterator{*this}; }
  [[nodiscard]] static std::default_sentinel_t end() noexcept { return {}; }

 private:
  friend ChunkStream chunks(std::span<const std::filesystem::path>, const ChunkOptions&,
                            const Engine&);
  friend ChunkStream chunks(const StoredArray&, const ChunkOptions&);
  class HEADRACE_HIDDEN State;
  HEADRACE_HIDDEN explicit ChunkStream(std::unique_ptr<State> state) noexcept;

  std::unique_ptr<State> state_;
};

/// Iterates over a `.npy` file, a tensor of a model or a raw file in chunks of whole rows. Several
/// files are joined along the first axis. It reads all headers at once, and throws `bad_format` for
/// files that do not fit together and `out_of_range` for a start past the end.
///
/// Chunks cross the borders between files, but take new rows from at most 32, so tiny files give
/// smaller chunks. With more files than that, each is opened when it is reached, and it is an error
/// if it has been replaced meanwhile. 0-d tensors, packed rows that split a byte, and raw files
/// with bytes after the last whole row are refused. By default, an array larger than the available
/// memory is read past the page cache, unless it is in Fortran order.
[[nodiscard]] HEADRACE_API ChunkStream chunks(std::span<const std::filesystem::path> paths,
                                              const ChunkOptions& options = {},
                                              const Engine& engine = default_engine());
[[nodiscard]] HEADRACE_API ChunkStream chunks(const std::filesystem::path& path,
                                              const ChunkOptions& options = {},
                                              const Engine& engine = default_engine());

/// The same for an open array, on its engine. `dtype` is then always a cast, and the options that
/// say how to open a file are refused.
[[nodiscard]] HEADRACE_API ChunkStream chunks(const StoredArray& array,
                                              const ChunkOptions& options = {});

}  // namespace headrace
