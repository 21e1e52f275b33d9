#include <fcntl.h>
#include <sys/stat.h>

#include "storage/local/blocks.hpp"
#include "storage/local/page_cache.hpp"
#include "support/test.hpp"

namespace headrace::storage {
namespace {

TEST(Blocks, ASegmentIsCutAtItsFirstAndLastBorder) {
  Bytes memory(10000);
  const auto [head, body, tail] = cut_at(4096, {4000, memory.data(), 9000});
  EXPECT_EQ(head.length, 96);
  EXPECT_EQ(body.offset, 4096);
  EXPECT_EQ(body.memory, &memory[96]);
  EXPECT_EQ(body.length, 8192);
  EXPECT_EQ(tail.end(), 13000);
  EXPECT_EQ(cut_at(4096, {4000, memory.data(), 200}).head.length, 200);
}

TEST(Blocks, AWindowGrowsOverNeighboursWhileItFits) {
  const std::vector<Segment> segments{
      {100, nullptr, 10}, {5000, nullptr, 10}, {50000, nullptr, 10}};
  EXPECT_EQ(window_over(segments, 65536).range, (Range{0, 8192}));
  EXPECT_EQ(window_over(segments, 65536).count, 2);
  EXPECT_EQ(window_over(segments, 4096).count, 1);
  EXPECT_EQ(window_over(segments, 0).count, 0);
}

TEST(Blocks, OnlyAscendingCloseSegmentsAreDense) {
  const std::vector<Segment> close{{100, nullptr, 10}, {300, nullptr, 10}};
  EXPECT_EQ(dense_span(close, 256), (Range{100, 210}));
  EXPECT_EQ(dense_span(close, 16), std::nullopt);
  EXPECT_EQ(dense_span(std::vector{close[1], close[0]}, 256), std::nullopt);
}

void expect_true_answers(const OpenFile& file) {
  Bytes half(4 * mib);
  EXPECT_FALSE(page_cache::holds(file, {0, half.size()}));
  ASSERT_EQ(::pread(file.scattered().get(), half.data(), half.size(), 0), std::ssize(half));
  EXPECT_TRUE(page_cache::holds(file, {1, half.size() - 1}));
  EXPECT_FALSE(page_cache::holds(file, {half.size(), half.size()}));
}

TEST(PageCache, TellsCachedFromCold) {
  const Folder folder;
  if (!folder.is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  const auto path = folder.write("file", random_bytes(8 * mib));
  make_cold(path);
  expect_true_answers(OpenFile{path, O_RDONLY});
}

TEST(PageCache, IsNotFooledByAFileThatTheUserMayNotWrite) {
  const Folder folder;
  if (!folder.is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  if (::geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  const auto path = folder.write("file", random_bytes(8 * mib));
  make_cold(path);
  const OpenFile file{path, O_RDONLY};
  ASSERT_TRUE(file.scattered());
  ASSERT_EQ(::seteuid(65534), 0);
  expect_true_answers(file);
  ASSERT_EQ(::seteuid(0), 0);
}

TEST(Opening, WhatIsNotARegularFileIsNamed) {
  const Folder folder;
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  for (const Mode mode : {Mode::read, Mode::update, Mode::write, Mode::replace}) {
    const auto opening = [mode](const std::filesystem::path& path) {
      return [=] { const File file{path, mode}; };
    };
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "a directory", opening(folder.path())));
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "a pipe", opening(folder / "pipe")));
    EXPECT_TRUE(fails_with(ErrorCode::not_found, "no/such'", opening(folder / "no/such")));
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "null byte",
                           opening(folder / std::string_view{"a\0b", 3})));
  }
}

}  // namespace
}  // namespace headrace::storage
