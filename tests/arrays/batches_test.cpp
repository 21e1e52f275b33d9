#include <algorithm>
#include <map>
#include <numeric>

#include <rapidcheck.h>

#include "arrays/epoch_order.hpp"
#include "arrays/file_pattern.hpp"
#include "support/models.hpp"

namespace headrace::batches_test {
namespace {

using arrays::EpochOrder;
using arrays::Permutation;
using arrays::ShuffleWindows;
using Numbers = std::vector<std::uint64_t>;

Numbers counting(std::uint64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Numbers first_rows(EpochOrder order, std::uint64_t count) {
  Numbers rows = counting(count);
  order.find_rows(rows);
  return rows;
}

TEST(EpochOrder, IsTheOneThatCheckpointsRelyOn) {
  EXPECT_EQ(first_rows({8, 7, 3, {}}, 8), (Numbers{4, 7, 6, 5, 0, 2, 1, 3}));
  EXPECT_EQ(first_rows({1'000'000'000, 7, 3, {}}, 3), (Numbers{606969333, 812329334, 120372445}));
  EXPECT_EQ(first_rows({9, 7, 3, ShuffleWindows{2, 2, {0, 5, 9}}}, 9),
            (Numbers{6, 8, 5, 7, 2, 4, 3, 0, 1}));
}

TEST(EpochOrder, HasEachRowOnceAndCanBeEnteredAnywhere) {
  EXPECT_TRUE(rc::check([](std::uint64_t seed, bool has_windows) {
    const auto below = [](std::uint64_t end) {
      return *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, end));
    };
    ShuffleWindows windows{1 + below(20), 1 + below(5), {0}};
    for (int file = 0; file < 4; ++file) {
      windows.file_starts.push_back(windows.file_starts.back() + below(100));
    }
    const std::uint64_t count = windows.file_starts.back();
    EpochOrder order{count, seed, 0, has_windows ? std::optional{windows} : std::nullopt};
    Numbers rows = first_rows(order, count);

    Numbers backwards = counting(count);
    std::ranges::reverse(backwards);
    order.find_rows(backwards);
    RC_ASSERT(std::equal(rows.rbegin(), rows.rend(), backwards.begin()));
    std::ranges::sort(rows);
    RC_ASSERT(rows == counting(count));
  }));
}

TEST(Permutation, GivesEachOrderOfAFewNumbersEquallyOften) {
  std::map<Numbers, int> counts;
  for (std::uint64_t key = 0; key < 12'000; ++key) {
    const Permutation order{4, key * key};
    ++counts[{order[0], order[1], order[2], order[3]}];
  }
  EXPECT_EQ(counts.size(), 24U);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 500, 100);
}

TEST(NaturalOrder, ComparesNumbersByTheirValue) {
  const std::vector<std::string> sorted{
      "a", "a02", "a2", "a2b9", "a2b10", "a9", "a010", "a11", "a100000000000000000000000", "ab"};
  std::vector<std::string> names{sorted.rbegin(), sorted.rend()};
  std::ranges::sort(names, arrays::precedes_naturally);
  EXPECT_EQ(names, sorted);
}

/// Row i is the two numbers 2i and 2i + 1.
class StoredArrays : public TargetTest {
 protected:
  static constexpr std::uint64_t rows = 60;

  [[nodiscard]] StoredArray open() const {
    std::filesystem::path path;
    for (std::uint64_t file = 0; file < 12; ++file) {
      Numbers numbers(10);
      std::iota(numbers.begin(), numbers.end(), 10 * file);
      path = folder().write(
          std::to_string(file) + ".npy",
          npy_file("{'descr':'<u8','fortran_order':False,'shape':(5,2)}", as_text(numbers)));
    }
    return open_array(path.parent_path() / "*.npy", {}, engine());
  }

  [[nodiscard]] static std::string bytes_of_rows(const Numbers& taken) {
    Numbers numbers;
    for (const std::uint64_t row : taken) numbers.insert(numbers.end(), {2 * row, (2 * row) + 1});
    return as_text(numbers);
  }
};
INSTANTIATE_TEST_SUITE_P(, StoredArrays, TargetTest::targets(), TargetTest::name);

TEST_P(StoredArrays, AreReadBySliceAndByRowsAcrossFiles) {
  const StoredArray array = open();
  EXPECT_EQ(array.info().shape, (Shape{rows, 2}));
  Buffer memory = poisoned(48, target());
  array.gather(std::vector<std::int64_t>{-1, 3, 52}, {memory});
  EXPECT_EQ(as_text(download(memory)), bytes_of_rows({59, 3, 52}));

  Buffer narrow = poisoned(3, target());
  array.read_async({Range{50, 0, -20}, 1}, {narrow, DType::uint8}).wait();
  EXPECT_EQ(as_text(download(narrow)), as_text(std::vector<std::uint8_t>{101, 61, 21}));
  EXPECT_THROW(array.read({}, {memory}), Error);
  EXPECT_THROW(array.gather(std::vector<std::int64_t>{60}, {memory}), Error);
}

TEST_P(StoredArrays, GiveAlignedBatchesThatResumeAtAPosition) {
  const std::vector arrays(2, open());
  const BatchOptions options{.size = 7,
                             .shuffle = true,
                             .device = target(),
                             .dtypes = {std::nullopt, DType::int64},
                             .read_ahead = 6 * 7 * 32};
  BatchStream stream = batches(arrays, options);
  stream.seek({.epoch = 1});
  std::vector<Batch> kept;
  while (auto batch = stream.next()) kept.push_back(std::move(*batch));
  EXPECT_EQ(stream.position(), (BatchPosition{1, 9}));
  Numbers seen;
  for (const Batch& batch : kept) {
    seen.insert(seen.end(), batch.rows.begin(), batch.rows.end());
    for (const Buffer& memory : batch.memory) {
      EXPECT_EQ(as_text(download(memory)), bytes_of_rows(batch.rows));
    }
  }
  EXPECT_NE(seen, counting(rows));
  EXPECT_TRUE(std::ranges::is_permutation(seen, counting(rows)));

  for (const std::uint64_t batch : {5U, 2U}) {
    stream.seek({1, batch});
    EXPECT_EQ(stream.next().value().rows, kept[batch].rows);
  }
  EXPECT_THROW(stream.seek({0, 10}), Error);
}

TEST_P(StoredArrays, GiveChunksOfANumberOfRows) {
  ChunkStream stream = chunks(open(), {.device = target(), .start = 54, .rows = 4});
  EXPECT_EQ(as_text(download(stream.next().value().memory)), bytes_of_rows({54, 55, 56, 57}));
  EXPECT_EQ(as_text(download(stream.next().value().memory)), bytes_of_rows({58, 59}));
  EXPECT_FALSE(stream.next());
}

}  // namespace
}  // namespace headrace::batches_test
