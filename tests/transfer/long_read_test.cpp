// Reads that fill each worker's slots more than once, whose copies share one stream.

#include <algorithm>
#include <random>

#include "cuda/context.hpp"
#include "support/test.hpp"

namespace headrace::long_read_test {
namespace {

const Bytes& bytes() {
  static const Bytes shared = random_bytes((41 * mib) + 11, 6);
  return shared;
}

class LongRead : public GpuTest {
 protected:
  File long_file() {
    use_engine(Engine{{.threads = 8}});
    return file_with(bytes());
  }

  static void check_from(const File& file, std::size_t offset) {
    const auto expected = std::span{bytes()}.subspan(offset);
    Buffer memory = poisoned(expected.size(), gpu);
    const Report report = file.read(memory, offset, {.checksum = true});
    EXPECT_EQ(report.routes.at("staged"), expected.size());
    EXPECT_EQ(report.crc32c, reference_crc(expected));
    EXPECT_TRUE(same_bytes(download(memory), expected));
  }
};

TEST_F(LongRead, TakesOneCopyForEachTask) {
  const File file = long_file();
  Buffer memory = poisoned(40 * mib, gpu);
  file.read(memory);
  EXPECT_TRUE(same_bytes(download(memory), part(bytes(), 0, 40 * mib)));
  ASSERT_EQ(engine().counters().size(), 1);
  EXPECT_EQ(engine().counters()[0].operations, 20);
}

TEST_F(LongRead, AShortOneTakesSmallerTasksAndIsExactAtAnyOffsetAndLength) {
  const File file = long_file();
  Buffer whole{32 * mib, gpu};
  file.read(whole);
  EXPECT_EQ(engine().counters().at(0).operations, 32);
  for (const std::size_t length : {(256 * kib) + 1, mib + 15, (20 * mib) - 1}) {
    for (const std::size_t offset : {0UL, 1UL, mib - 7}) {
      Buffer memory = poisoned(length, gpu);
      file.read(memory, offset);
      EXPECT_TRUE(same_bytes(download(memory), part(bytes(), offset, length))) << offset;
    }
  }
}

TEST_F(LongRead, IsExactFromAnyOffsetWarmOrCold) {
  const File file = long_file();
  for (const std::size_t offset : {0UL, 1UL, (2 * mib) - 1, (3 * mib) + 4095}) {
    check_from(file, offset);
    make_cold(file.path());
    check_from(file, offset);
  }
}

TEST_F(LongRead, GathersRowsOfAnyLength) {
  const File file = long_file();
  for (const std::size_t length : {1000UL, 4096UL, mib + 1, 2 * mib, (4 * mib) - 1}) {
    std::mt19937_64 random{length};
    std::vector<std::uint64_t> offsets(40 * mib / length);
    Bytes expected(offsets.size() * length);
    for (std::size_t row = 0; row < offsets.size(); ++row) {
      offsets[row] = random() % (bytes().size() - length);
      put(part(bytes(), offsets[row], length), &expected[row * length]);
    }
    Buffer memory = poisoned(expected.size(), gpu);
    file.gather(memory, offsets, length);
    EXPECT_TRUE(same_bytes(download(memory), expected)) << length;
  }
}

TEST_F(LongRead, LeavesTheGapsBetweenRowsAlone) {
  const File file = long_file();
  for (const std::size_t length : {4096UL, mib}) {
    const std::size_t count = 40 * mib / length;
    const std::size_t stride = length + 16;
    Bytes expected(count * stride, std::byte{poison});
    for (std::size_t row = 0; row < count; ++row) {
      put(part(bytes(), 3 + (row * length), length), &expected[row * stride]);
    }
    Buffer memory = poisoned(expected.size(), gpu);
    engine().read({{Extent{&file, 3, length, memory.data(), count, length, stride}}});
    EXPECT_TRUE(same_bytes(download(memory), expected)) << length;
  }
}

TEST_F(LongRead, ThatFailsLeavesNoCopyBehindAndHarmsNoLaterOne) {
  if (fake_driver() == nullptr) GTEST_SKIP() << "it needs the fake driver";
  const File file = long_file();
  Buffer memory{bytes().size(), gpu};
  for (const char* function : {"cuMemcpyAsync", "cuEventRecord", "cuEventQuery"}) {
    for (const long successes : {0, 3, 9}) {
      fake_driver()->fail_once(function, successes, CUDA_ERROR_UNKNOWN);
      EXPECT_TRUE(fails_with(ErrorCode::device, "CUDA_ERROR", [&] { file.read(memory); }));
      fill(memory, poison);
      cuda::check(cuda::ContextScope { gpu } -> context_synchronize(), "wait for every stream");
      EXPECT_TRUE(same_bytes(download(memory), Bytes(memory.size(), std::byte{poison})));
    }
  }
  check_from(file, 0);
}

}  // namespace
}  // namespace headrace::long_read_test
