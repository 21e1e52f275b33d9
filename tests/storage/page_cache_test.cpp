#include "storage/local/page_cache.hpp"

#include "support/test.hpp"

namespace headrace::storage::page_cache {
namespace {

bool reads_huge_pages(std::string_view release, std::string_view huge_page_size) {
  const Folder machine;
  machine.write("proc/sys/kernel/osrelease", release);
  machine.write("sys/kernel/mm/transparent_hugepage/hpage_pmd_size", huge_page_size);
  return kernel_reads_huge_pages(platform::SystemFiles{machine.path()});
}

TEST(PageCache, IsFilledByFaultsOnlyWhereTheyReadTwoMebibytes) {
  EXPECT_TRUE(reads_huge_pages("6.8.0-45-generic\n", "2097152\n"));
  EXPECT_FALSE(reads_huge_pages("6.8.0-1013-nvidia-64k\n", "536870912\n"));
  EXPECT_FALSE(reads_huge_pages("5.15.0-119-generic\n", "2097152\n"));
  EXPECT_FALSE(reads_huge_pages("6.8.0-45-generic\n", ""));
}

TEST(PageCache, AHostDestinationCountsAgainstIt) {
  const Folder machine;
  machine.write("proc/meminfo", "MemAvailable: 10 kB\n");
  const platform::SystemFiles system{machine.path()};
  EXPECT_FALSE(note_if_too_large(system, 10240, false));
  EXPECT_TRUE(note_if_too_large(system, 10241, false));
  EXPECT_FALSE(note_if_too_large(system, 5120, true));
  EXPECT_TRUE(note_if_too_large(system, 5121, true));
}

}  // namespace
}  // namespace headrace::storage::page_cache
