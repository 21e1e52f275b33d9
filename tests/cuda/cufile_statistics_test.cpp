#include <cstring>
#include <map>

#include "cuda/cufile.hpp"
#include "support/test.hpp"

namespace headrace::cuda::statistics_test {
namespace {

using Words = std::map<std::size_t, std::uint64_t>;

// The words that were not zero, by offset, after a read of 1 MiB and a write of 8 KiB in compat
// mode on an H200.
const Words of_1_17{{0, 1},          {16, 1},     {32, 1},   {40, 1},        {96, 1048576},
                    {104, 8192},     {144, 1},    {152, 1},  {160, 980},     {168, 36},
                    {584, 1},        {784, 1},    {1024, 1}, {1032, 0x1111}, {1040, 0x2222},
                    {1048, 1048576}, {1072, 969}, {1080, 1}, {1104, 1},      {1152, 8192},
                    {1176, 35},      {1184, 1},   {1208, 1}};
const Words of_1_20{{0, 1},         {16, 1},        {32, 1},         {40, 1},     {96, 1048576},
                    {104, 8192},    {128, 867},     {136, 39},       {144, 1},    {152, 1},
                    {160, 867},     {168, 39},      {696, 1},        {896, 1},    {1136, 1},
                    {1144, 0x1111}, {1152, 0x2222}, {1160, 1048576}, {1184, 858}, {1192, 1},
                    {1216, 1},      {1264, 8192},   {1288, 38},      {1296, 1},   {1320, 1}};

std::optional<CuFileRequests> count(const Words& words, int version) {
  Bytes statistics(cufile_statistics_size);
  for (const auto& [offset, word] : words) std::memcpy(&statistics[offset], &word, sizeof word);
  const std::array uuids{std::bit_cast<CUuuid>(std::array<std::uint64_t, 2>{0x1111, 0x2222})};
  return count_requests(statistics, version, uuids);
}

TEST(CuFileStatistics, ShowCompatModeInBothLayouts) {
  for (const auto& requests : {count(of_1_17, 1170), count(of_1_20, 1190), count(of_1_20, 1200)}) {
    ASSERT_TRUE(requests);
    EXPECT_EQ(requests->direct, 0);
    EXPECT_EQ(requests->through_host, 2);
  }
}

TEST(CuFileStatistics, ProveNothingInAnotherLayoutThanTheVersionHas) {
  EXPECT_FALSE(count(of_1_20, 1170));
  EXPECT_FALSE(count(of_1_17, 1200));
}

TEST(CuFileStatistics, ProveNothingIfTheyDoNotAddUp) {
  for (const std::size_t offset : {96U, 104U, 1144U, 1200U, 1208U}) {
    Words words = of_1_20;
    ++words[offset];
    EXPECT_FALSE(count(words, 1200)) << offset;
  }
}

}  // namespace
}  // namespace headrace::cuda::statistics_test
