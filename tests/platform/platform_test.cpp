#include "platform/gds_support.hpp"
#include "platform/limits.hpp"
#include "platform/system_files.hpp"
#include "support/test.hpp"

namespace headrace::platform {
namespace {

class Machine : public testing::Test {
 protected:
  void has(std::string_view path, std::string_view text) { root_.write(path, text); }
  [[nodiscard]] SystemFiles system() const { return SystemFiles{root_.path()}; }

 private:
  Folder root_;
};

TEST(Mappings, GiveTheBytesOfFilesBehindSomeAddresses) {
  constexpr std::string_view maps =
      "1000-3000 r--s 0000a000 fe:00 17        /data/a b.npy\n"
      "3000-4000 rw-p 00000000 00:00 0 \n"
      "4000-5000 rw-p 00000000 00:00 0         [heap]\n"
      "5000-6000 rw-s 100000000 fe:00 18       /c\n";
  using Ranges = std::vector<MappedRange>;
  EXPECT_EQ(mapped_ranges(maps, 0x1010, 0x5008),
            (Ranges{{"/data/a b.npy", 0xa010, 0x1ff0}, {"/c", 0x1'0000'0000, 8}}));
  EXPECT_EQ(mapped_ranges(maps, 0x3000, 0x5000), Ranges{});
}

TEST_F(Machine, ThatShowsNothingHasNoKnownLimits) {
  EXPECT_EQ(available_memory(system()), std::nullopt);
  EXPECT_EQ(cpu_quota(system()), std::nullopt);
  EXPECT_EQ(usable_cpus(system()), allowed_cpus().size());
}

TEST_F(Machine, IsHeldToItsTightestCgroupWithDroppableCacheCountedAsFree) {
  has("proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:    8000 kB\n");
  EXPECT_EQ(available_memory(system()), 8000 * 1024);
  has("proc/self/cgroup", "0::/outer/inner\n");
  has("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  has("sys/fs/cgroup/outer/memory.max", "1000\n");
  has("sys/fs/cgroup/outer/memory.current", "900\n");
  has("sys/fs/cgroup/outer/memory.stat", "anon 400\nactive_file 200\ninactive_file 300\n");
  EXPECT_EQ(available_memory(system()), 600);
  has("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
  has("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(system()), 3);
}

TEST_F(Machine, InAVersion1ContainerFindsItsLimitsAtTheTop) {
  has("proc/self/cgroup", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n");
  has("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  has("sys/fs/cgroup/memory/memory.usage_in_bytes", "1200\n");
  has("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  has("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  has("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(available_memory(system()), 300);
  EXPECT_EQ(usable_cpus(system()), 1);
}

TEST_F(Machine, WithGarbledFilesHasNoKnownLimits) {
  has("proc/meminfo", "MemAvailable: lots\n");
  has("proc/self/cgroup", "nonsense\n:\n0::/\n");
  has("sys/fs/cgroup/cpu.max", "100 0\n");
  EXPECT_EQ(available_memory(system()), std::nullopt);
  EXPECT_EQ(cpu_quota(system()), std::nullopt);
}

TEST_F(Machine, NamesTheAllowedCpusOnAGpusNode) {
  has("sys/bus/pci/devices/0000:3b:00.0/local_cpulist", "0-3,8,16-19\n");
  const std::vector<unsigned> allowed{2, 3, 4, 8, 9, 19};
  EXPECT_EQ(cpus_near(system(), "0000:3B:00.0", allowed), (std::vector<unsigned>{2, 3, 8, 19}));
  EXPECT_TRUE(cpus_near(system(), "0000:af:00.0", allowed).empty());
}

TEST_F(Machine, NeedsNvidiaFsWithItsDevicesOrP2pdmaForGds) {
  const auto obstacle = [&] { return gds_obstacle(system()).value_or("none"); };
  EXPECT_TRUE(obstacle().starts_with("nvidia-fs is not loaded"));
  has("etc/cufile.json", "\"use_pci_p2pdma\": false, // true to enable\r\n");
  EXPECT_TRUE(obstacle().starts_with("nvidia-fs is not loaded"));
  has("etc/cufile.json", "\"use_pci_p2pdma\": true\r\n");
  EXPECT_EQ(obstacle(), "none");
  has("etc/cufile.json", "/* \"use_pci_p2pdma\": true */ {}");
  EXPECT_TRUE(obstacle().starts_with("nvidia-fs is not loaded"));
  has("etc/cufile.json", "{\"dir\": \"a//b\", \"use_pci_p2pdma\" :\n true}");
  EXPECT_EQ(obstacle(), "none");
  has("proc/driver/nvidia-fs/version", "2.25");
  EXPECT_TRUE(obstacle().ends_with("are missing"));
  has("dev/nvidia-fs0", "");
  EXPECT_EQ(obstacle(), "none");
  has("proc/sys/kernel/osrelease", "5.15.0-microsoft-standard-WSL2\n");
  EXPECT_TRUE(obstacle().starts_with("WSL"));
}

}  // namespace
}  // namespace headrace::platform
