// Large cached reads on few threads, which pin the page cache in place.

#include <sys/syscall.h>
#include <unistd.h>

#include <deque>
#include <fstream>
#include <optional>

#include "storage/local/page_cache.hpp"
#include "support/test.hpp"
#include "transfer/access.hpp"

namespace headrace::few_threads_test {
namespace {

const Bytes& bytes() {
  static const Bytes shared = random_bytes((130 * mib) + 11, 9);
  return shared;
}

/// The kernel's own count, so that a fault in the library's probe cannot skip these tests.
std::uint64_t huge_file_bytes_mapped() {
  std::ifstream counts{"/proc/self/smaps_rollup"};
  std::uint64_t kibibytes = 0;
  for (std::string word; counts >> word;) {
    if (word == "FilePmdMapped:") counts >> kibibytes;
  }
  return kibibytes * kib;
}

class FewThreads : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (has_ended()) return;
    use_engine(Engine{{.threads = 4}});
    file_.emplace(file_with(bytes()));
    memory_ = Buffer{bytes().size(), gpu};
    make_cold(file().path());
    ASSERT_TRUE(went_by(file().read(memory()), "staged"));
    const storage::OpenFile& raw = *detail::Access::source(file())->local()->open();
    // Where that is allowed, since the route changes if the system reclaims a page meanwhile. The
    // sanitizers ignore the C library's mlock.
    held_ = storage::page_cache::map_present(raw, {0, bytes().size()});
    ::syscall(SYS_mlock, held_.data(), bytes().size());
    if (!storage::page_cache::is_on_huge_pages(raw, 64 * mib)) {
      ASSERT_LT(huge_file_bytes_mapped(), 130 * mib) << "the library overlooks huge pages";
      GTEST_SKIP() << "this kernel or file system does not cache files on huge pages";
    }
    fill(memory(), poison);
  }

  [[nodiscard]] const File& file() const { return file_.value(); }
  std::span<std::byte> memory() { return memory_; }

  /// Reads all from `offset`, and checks the bytes and their checksum.
  Report checked_read(const File& file, std::size_t offset = 0) {
    const auto expected = std::span{bytes()}.subspan(offset);
    const auto destination = memory().first(expected.size());
    fill(memory(), poison);
    Report report = file.read(destination, offset, {.checksum = true});
    EXPECT_EQ(report.crc32c, crc32c(expected));
    EXPECT_EQ(report.cached_bytes, expected.size());
    EXPECT_TRUE(same_bytes(download(destination), expected));
    return report;
  }

  Report checked_read(EngineOptions options) {
    return checked_read(File{file().path(), Mode::read, Engine{std::move(options)}});
  }

 private:
  std::optional<File> file_;
  Buffer memory_;
  base::Mapping held_;
};

TEST_F(FewThreads, PinFromAnyOffset) {
  for (const std::size_t offset : {0UL, 4097UL}) {
    EXPECT_TRUE(went_by(checked_read(file(), offset), "pinned"));
  }
  EXPECT_TRUE(went_by(checked_read({.threads = 1}), "pinned"));
}

TEST_F(FewThreads, FillExtentsThatLieApartInMemory) {
  constexpr std::size_t length = (13 * mib) + 1;
  std::vector<Extent> extents;
  Bytes expected(10 * length);
  for (std::size_t i = 0; i < 10; ++i) {
    extents.push_back({&file(), i * length, length, &memory()[(9 - i) * length]});
    put(part(bytes(), i * length, length), &expected[(9 - i) * length]);
  }
  EXPECT_TRUE(went_by(engine().read(extents), "pinned"));
  EXPECT_TRUE(same_bytes(download(memory().first(expected.size())), expected));
}

TEST_F(FewThreads, PinForSeveralReadsAtOnce) {
  std::deque<Buffer> destinations;
  std::vector<Transfer> reads;
  while (reads.size() < 3) {
    const std::size_t offset = reads.size();
    reads.push_back(file().read_async(destinations.emplace_back(128 * mib, gpu), offset));
  }
  for (std::size_t i = 0; i < reads.size(); ++i) {
    EXPECT_TRUE(reads[i].wait().routes.contains("pinned"));
    EXPECT_TRUE(same_bytes(download(destinations[i]), part(bytes(), i, 128 * mib)));
  }
}

TEST_F(FewThreads, DoNotPinIfTheyAreManyOrTheCallerComputes) {
  EXPECT_TRUE(went_by(checked_read({.threads = 5}), "staged"));
  transfer::Request request{Direction::read,
                            {&detail::Access::source(file()), 1},
                            detail::Access::runtime(engine()).ledger};
  request.set_range(memory(), 0);
  EXPECT_TRUE(went_by(
      detail::Access::start(engine(), std::move(request), {}, transfer::Caller::computes).wait(),
      "staged"));
}

TEST_F(FewThreads, StageTheRestIfTheDriverRefusesAWindow) {
  if (fake_driver() == nullptr) GTEST_SKIP() << "it needs the fake driver";
  const auto pinned_until_then = [&] {
    fill(memory(), poison);
    Report report = file().read(memory());  // A checksum's kernel arguments would be pinned too.
    EXPECT_TRUE(same_bytes(download(memory()), bytes()));
    EXPECT_TRUE(has_note(report, "pinned was given up"));
    return report.routes["pinned"];
  };
  for (const long windows : {0, 1}) {
    fake_driver()->fail_once("cuMemHostRegister", windows, CUDA_ERROR_NOT_SUPPORTED);
    EXPECT_EQ(pinned_until_then(), windows == 0 ? 0 : 64 * mib);
  }
}

}  // namespace
}  // namespace headrace::few_threads_test
