#include <zlib.h>

#include <numeric>
#include <thread>

#include "arrays/array_files.hpp"
#include "arrays/blocks/block_grid.hpp"
#include "arrays/blocks/lru_cache.hpp"
#include "storage/local/path.hpp"
#include "support/models.hpp"

namespace headrace::blocks_test {
namespace {

using Cache = arrays::LruCache<int, int>;

TEST(LruCache, EvictsWhatWasUnusedLongest) {
  Cache cache{2};
  std::vector<int> made;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    const auto make = [&] { return std::make_shared<int>(made.emplace_back(key)); };
    EXPECT_EQ(*cache.get(key, true, make), key);
  }
  EXPECT_EQ(made, (std::vector{1, 2, 3, 2}));
}

TEST(LruCache, LetsOneThreadMakeAValueAndAnotherTakeOverIfThatFails) {
  Cache cache{2};
  const auto make = [] { return std::make_shared<int>(5); };
  std::jthread waiter;
  const auto fail = [&]() -> Cache::Shared {
    EXPECT_EQ(cache.get(1, false, make), nullptr);
    waiter = std::jthread{[&] { EXPECT_EQ(*cache.get(1, true, make), 5); }};
    throw std::runtime_error{"damaged"};
  };
  EXPECT_THROW(std::ignore = cache.get(1, true, fail), std::runtime_error);
}

/// A matrix of consecutive numbers in one file, as three bands of columns that zlib has compressed.
class Blocks : public TargetTest {
 protected:
  static constexpr std::uint32_t rows = 600;
  static constexpr std::uint32_t band = 200;

  [[nodiscard]] StoredArray open() const {
    std::string file;
    arrays::BlockTable table;
    for (std::uint32_t block = 0; block < 3; ++block) {
      std::vector<std::uint32_t> numbers(rows * band);
      for (std::uint32_t i = 0; i < numbers.size(); ++i) {
        numbers[i] = (i / band * 3 * band) + (block * band) + (i % band);
      }
      uLongf size = ::compressBound(4 * numbers.size());
      std::string packed(size, '\0');
      ::compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
                  reinterpret_cast<const Bytef*>(numbers.data()), 4 * numbers.size(), 1);
      table.entries.push_back({block, {file.size(), size}});
      file.append(packed, 0, size);
    }
    const auto source = storage::open_for_reading(folder().write("blocks", file));
    const TensorInfo info{
        .dtype = DType::uint32, .shape = {rows, 3 * band}, .bytes = 12 * rows * band};
    const arrays::BlockLayout layout{
        {rows, band}, {}, {{arrays::Codec::Kind::deflate}}, std::string(4, '\0'), table};
    arrays::RowFile described;
    described.path = source->name();
    described.tensor.info = info;
    described.grid = std::make_shared<arrays::BlockGrid>(info.shape, layout, "");
    described.identity = source->identity();
    described.version = source->version();
    described.source = source;
    return StoredArray{std::make_shared<arrays::ArrayFiles>(std::vector{described}, engine())};
  }
};
INSTANTIATE_TEST_SUITE_P(, Blocks, TargetTest::targets(), TargetTest::name);

TEST_P(Blocks, AreSharedByTheThreadsOfAReadAndOfABatchStream) {
  const StoredArray array = open();
  std::vector<std::uint32_t> numbers(3 * rows * band);
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::string expected = as_text(numbers);
  Buffer memory = poisoned(expected.size(), target());
  array.read({}, {memory});
  EXPECT_TRUE(as_text(download(memory)) == expected);

  BatchStream stream = batches({&array, 1}, {.size = 250, .shuffle = true, .device = target()});
  while (const auto batch = stream.next()) {
    std::string wanted;
    for (const std::uint64_t row : batch->rows)
      wanted += expected.substr(row * 12 * band, 12 * band);
    EXPECT_TRUE(as_text(download(batch->memory[0])) == wanted);
  }
}

}  // namespace
}  // namespace headrace::blocks_test
