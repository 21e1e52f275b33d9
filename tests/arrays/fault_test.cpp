// Reads, batches and chunks of each kind of stored array under random faults.

#include <zlib.h>

#include <algorithm>
#include <numeric>

#include "arrays/array_files.hpp"
#include "arrays/blocks/block_grid.hpp"
#include "storage/local/path.hpp"
#include "support/models.hpp"
#include "support/random_faults.hpp"

namespace headrace::array_fault_test {
namespace {

using Rows = std::vector<std::uint64_t>;

Rows counting(std::uint64_t first, std::uint64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

std::string deflated(const std::string& plain) {
  uLongf size = ::compressBound(plain.size());
  std::string packed(size, '\0');
  ::compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
              reinterpret_cast<const Bytef*>(plain.data()), plain.size(), 0);
  return packed.substr(0, size);
}

/// The array is a matrix of consecutive numbers, in four pieces of equally many rows.
class Trial {
 public:
  Trial(std::uint64_t seed, const Folder& parent, Tally& tally)
      : dice_{seed},
        tally_{&tally},
        folder_{parent.path()},
        engine_{{.threads = 1 + static_cast<unsigned>(dice_.below(4)),
                 .staging_limit = dice_.among({18 * mib, 256 * mib})}},
        columns_{dice_.among({3U, 257U, 16'384U})},
        rows_{pieces * (1 + dice_.below(std::min<std::uint64_t>(250'000 / columns_, 500)))},
        array_{open(seed % 4)} {}

  void run_round() {
    device_ = dice_.one_in(4) ? Device::host() : gpu_or_host();
    dtype_ = dice_.among({DType::uint32, DType::uint32, DType::uint64});
    cache_ = dice_.among({Cache::automatic, Cache::keep, Cache::bypass});
    if (dice_.one_in(3)) {
      for (const std::string& name : folder_.names()) make_cold(folder_ / name);
    }
    switch (dice_.below(4)) {
      case 0: return read_batches();
      case 1: return read_chunks();
      default: return read_once();
    }
  }

 private:
  static constexpr std::uint64_t pieces = 4;

  template <typename Number = std::uint32_t>
  [[nodiscard]] std::string bytes_of_rows(const Rows& rows) const {
    std::vector<Number> numbers(rows.size() * columns_);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::span own = std::span{numbers}.subspan(i * columns_, columns_);
      std::iota(own.begin(), own.end(), static_cast<Number>(rows[i] * columns_));
    }
    return as_text(numbers);
  }

  [[nodiscard]] std::string piece(std::uint64_t number) const {
    return bytes_of_rows(counting(number * rows_ / pieces, rows_ / pieces));
  }

  [[nodiscard]] StoredArray open(std::uint64_t kind) const {
    switch (kind) {
      case 0: return open_raw_files();
      case 1: return open_compressed();
      case 2: return open_block_table();
      default: return open_shards();
    }
  }

  [[nodiscard]] StoredArray open_raw_files() const {
    for (std::uint64_t i = 0; i < pieces; ++i) folder_.write(std::to_string(i), piece(i));
    return open_array(folder_ / "*", {.dtype = DType::uint32, .row_shape = {columns_}}, engine_);
  }

  [[nodiscard]] StoredArray open_compressed() const {
    const std::string all = bytes_of_rows(counting(0, rows_));
    const TensorWrite tensor{"x", DType::uint32, {rows_, columns_}, std::as_bytes(std::span{all})};
    save(folder_ / "x.hrz", {&tensor, 1}, {}, engine_);
    return open_array(folder_ / "x.hrz", {}, engine_);
  }

  /// As HDF5 stores it.
  [[nodiscard]] StoredArray open_block_table() const {
    std::string file;
    arrays::BlockTable table;
    for (std::uint64_t i = 0; i < pieces; ++i) {
      const std::string block = deflated(piece(i));
      table.entries.push_back({i, {file.size(), block.size()}});
      file += block;
    }
    return open_blocks(file, table);
  }

  /// As Zarr stores it, with two blocks and their index in each file.
  [[nodiscard]] StoredArray open_shards() const {
    for (std::uint64_t i = 0; i < pieces; i += 2) {
      const std::string first = deflated(piece(i));
      const std::string second = deflated(piece(i + 1));
      folder_.write(std::to_string(i / 2) + ".0",
                    first + second + as_text(Rows{0, first.size(), first.size(), second.size()}));
    }
    return open_blocks("{}", arrays::BlockFiles{"", ".", {{.blocks = {2, 1}}}});
  }

  template <typename Storage>
  [[nodiscard]] StoredArray open_blocks(std::string_view content, const Storage& storage) const {
    arrays::RowFile file;
    file.source = storage::open_for_reading(folder_.write("array", content));
    file.path = file.source->name();
    file.identity = file.source->identity();
    file.version = file.source->version();
    file.tensor.info = {
        .dtype = DType::uint32, .shape = {rows_, columns_}, .bytes = 4 * rows_ * columns_};
    const arrays::BlockLayout layout{{rows_ / pieces, columns_},
                                     {},
                                     {{arrays::Codec::Kind::deflate}},
                                     std::string(4, '\0'),
                                     storage};
    file.grid = std::make_shared<arrays::BlockGrid>(file.tensor.info.shape, layout, "");
    return StoredArray{std::make_shared<arrays::ArrayFiles>(std::vector{file}, engine_)};
  }

  [[nodiscard]] std::string expected(const Rows& rows) const {
    return dtype_ == DType::uint32 ? bytes_of_rows(rows) : bytes_of_rows<std::uint64_t>(rows);
  }

  void check(const Buffer& memory, const Rows& rows) const {
    const std::string wanted = expected(rows);
    EXPECT_TRUE(same_bytes(download(memory), std::as_bytes(std::span{wanted})));
  }

  /// A slice or a list of rows.
  void read_once() {
    const std::uint64_t first = dice_.below(rows_);
    Rows rows = counting(first, 1 + dice_.below(rows_ - first));
    const bool is_list = dice_.one_in(2);
    if (is_list) std::ranges::generate(rows, [&] { return dice_.below(rows_); });
    const std::vector<std::int64_t> list{rows.begin(), rows.end()};
    Buffer memory = poisoned(expected(rows).size(), device_);
    const bool is_cancelled = dice_.one_in(6);
    const auto read = [&] {
      const TransferOptions options{.cache = cache_};
      const Transfer transfer = is_list ? array_.gather_async(list, {memory, dtype_}, options)
                                        : array_.read_async({Range{list.front(), list.back() + 1}},
                                                            {memory, dtype_}, options);
      if (is_cancelled) transfer.cancel();
      EXPECT_TRUE(transfer.wait_for(60s));
      transfer.wait();
    };
    if (attempt(is_cancelled, read)) check(memory, rows);
  }

  /// After an error, the stream resumes at its position with the batch that is due.
  void read_batches() {
    BatchStream stream = batches({&array_, 1}, {.size = 1 + dice_.below(rows_ / 3),
                                                .shuffle = !dice_.one_in(3),
                                                .device = device_,
                                                .dtypes = {dtype_},
                                                .read_ahead = dice_.size(8 * mib),
                                                .cache = cache_});
    const std::uint64_t count = dice_.one_in(3) ? dice_.below(stream.size()) : stream.size();
    std::vector<Batch> kept;
    const auto take_the_rest = [&] {
      while (kept.size() < count) kept.push_back(stream.next().value());
    };
    if (!attempt(false, take_the_rest)) {
      EXPECT_EQ(stream.position().batch, kept.size());
      stream.seek(stream.position());
      take_the_rest();
    }
    Rows seen;
    for (const Batch& batch : kept) {
      check(batch.memory.front(), batch.rows);
      seen.insert(seen.end(), batch.rows.begin(), batch.rows.end());
    }
    std::ranges::sort(seen);
    EXPECT_TRUE(count < stream.size() || seen == counting(0, rows_));
  }

  /// The stream may be dropped early, and then under the faults.
  void read_chunks() {
    const ChunkOptions options{
        .device = device_, .dtype = dtype_, .cache = cache_, .rows = 1 + dice_.below(rows_ / 2)};
    const std::uint64_t wanted = dice_.one_in(3) ? dice_.below(rows_) : rows_;
    std::vector<Chunk> kept;
    attempt(false, [&] {
      ChunkStream stream = chunks(array_, options);
      for (std::uint64_t taken = 0; taken < wanted; taken += kept.back().shape.front()) {
        kept.push_back(stream.next().value());
        EXPECT_EQ(kept.back().first_row, taken);
      }
    });
    for (const Chunk& chunk : kept) check(chunk.memory, counting(chunk.first_row, chunk.shape[0]));
  }

  bool attempt(bool is_cancelled, const std::function<void()>& work) {
    const RandomFaults faults{dice_};
    return tally_->attempt(faults, is_cancelled, work);
  }

  Dice dice_;
  Tally* tally_;
  Folder folder_;
  Engine engine_;
  std::uint64_t columns_;
  std::uint64_t rows_;
  StoredArray array_;
  Device device_;
  DType dtype_{};
  Cache cache_{};
};

using ArrayFaults = EngineTest;

TEST_F(ArrayFaults, NeverMakeAWrongByteOrAHangOrSkipABatch) {
  for_each_seed(12, [&](std::uint64_t seed, Tally& tally) {
    Trial trial{seed, folder(), tally};
    for (int round = 0; round < 8 && !HasFailure(); ++round) trial.run_round();
  });
}

}  // namespace
}  // namespace headrace::array_fault_test
