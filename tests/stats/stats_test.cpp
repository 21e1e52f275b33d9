#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <future>
#include <thread>

#include "stats/counters.hpp"
#include "support/test.hpp"
#include "transfer/counters/table.hpp"

namespace headrace::cli {
namespace {

using stats::NvidiaFs;

class Published : public TargetTest {
 protected:
  /// What this process has read to the target since the test began.
  [[nodiscard]] stats::CounterRow gain() const {
    for (const stats::CounterRow& row : stats::read_process(::getpid()).rows) {
      if (row.device == target() && row.direction == Direction::read &&
          to_string(row.route) == route_or_host("staged")) {
        return stats::gain_since(before_, ::getpid(), row);
      }
    }
    return {};
  }

 private:
  stats::ProcessList before_ = stats::read_all_processes();
};

INSTANTIATE_TEST_SUITE_P(On, Published, TargetTest::targets(), TargetTest::name);

TEST_P(Published, CountersAddUpAllEnginesAndOutliveThem) {
  const auto path = folder().write("data", random_bytes(5000));
  Buffer memory{5000, target()};
  File{path, Mode::read, engine()}.read(memory);
  File{path, Mode::read, Engine{}}.read(memory.span().first(100));

  const stats::CounterRow row = gain();
  EXPECT_EQ(row.bytes, 5100);
  EXPECT_EQ(row.operations, 2);
  EXPECT_EQ(row.size_bytes[12], 1);
  EXPECT_GT(row.nanoseconds, 0);
  EXPECT_EQ(row.pci_address.empty(), target().is_host());
  EXPECT_EQ(engine().counters().at(0).bytes, 5000);
}

TEST_P(Published, CountersMoveWhileATransferRuns) {
  use_engine(Engine{{.threads = 1}});
  const File file = file_with(random_bytes(8 * mib));
  Buffer memory{8 * mib, target()};
  std::promise<std::uint64_t> at_last_chunk;
  const IoFaults faults{[&](Call call, std::uint64_t offset) {
    if (call == Call::read && offset == 6 * mib) at_last_chunk.set_value(gain().bytes);
    return Fault{};
  }};
  file.read(memory);
  auto seen = at_last_chunk.get_future();
  ASSERT_EQ(seen.wait_for(0s), std::future_status::ready);
  EXPECT_GE(seen.get(), 4 * mib);  // One more may still be on its way to the GPU.
  EXPECT_EQ(gain().bytes, 8 * mib);
}

TEST(SharedCounters, LoseNothingWhenThreadsOfTwoEnginesCountAtOnce) {
  constexpr std::uint64_t counts = 200'000;
  const stats::ProcessList before = stats::read_all_processes();
  transfer::CounterTable first;
  transfer::CounterTable second;
  std::vector<std::jthread> threads;
  for (transfer::CounterTable* table : {&first, &second, &first, &second}) {
    threads.emplace_back([&counters = table->of(Device::host())] {
      for (std::uint64_t i = 0; i < counts; ++i) {
        counters.count(Route::gds, Direction::write, 3, base::Clock::now());
      }
      counters.count_error(Route::gds, Direction::write);
    });
  }
  threads.clear();

  EXPECT_EQ(first.snapshot().at(0).operations, 2 * counts);
  EXPECT_EQ(second.snapshot().at(0).bytes, 6 * counts);
  const stats::Process process = stats::read_process(::getpid());
  const auto row = std::ranges::find_if(process.rows, [](const stats::CounterRow& each) {
    return each.device.is_host() && each.route == Route::gds;
  });
  ASSERT_NE(row, process.rows.end());
  const stats::CounterRow gain = stats::gain_since(before, process.id, *row);
  EXPECT_EQ(gain.operations, 4 * counts);
  EXPECT_EQ(gain.bytes, 12 * counts);
  EXPECT_EQ(gain.errors, 4);
}

class ForkedCounters : public EngineTest {
 protected:
  void read(std::size_t size) {
    Bytes memory(size);
    file_.read(memory);
    EXPECT_TRUE(same_bytes(memory, part(bytes_, 0, size)));
  }

  static void in_child(const std::function<void()>& body) {
    std::fflush(stdout);
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(60);
      EXPECT_NO_THROW(body());
      std::fflush(stdout);
      ::_exit(HasFailure() ? 1 : 0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }

  static bool publishes_nothing() {
    return fails_with(ErrorCode::not_found, "publishes none",
                      [] { (void)stats::read_process(::getpid()); });
  }

  static std::uint64_t published_bytes() {
    std::uint64_t bytes = 0;
    for (const stats::CounterRow& row : stats::read_process(::getpid()).rows) bytes += row.bytes;
    return bytes;
  }

 private:
  Bytes bytes_ = random_bytes(1000);
  File file_ = file_with(bytes_);
};

TEST_F(ForkedCounters, AChildStartsFromNothingAndLeavesItsParentsAlone) {
  read(1000);
  const std::uint64_t parents = published_bytes();
  in_child([&] {
    EXPECT_TRUE(publishes_nothing());
    read(77);
    EXPECT_EQ(published_bytes(), 77);
  });
  EXPECT_EQ(published_bytes(), parents);
}

TEST_F(ForkedCounters, TransfersAndAnEnginesOwnCountersNeedNoMemfd) {
  in_child([&] {
    std::array<sock_filter, 4> filter{
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{filter.size(), filter.data()};
    ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    read(77);
    EXPECT_EQ(engine().counters().at(0).bytes, 77);
    EXPECT_TRUE(publishes_nothing());
  });
}

TEST_F(ForkedCounters, ALimitOnFileSizesRaisesNoSignal) {
  in_child([&] {
    rlimit usual{};
    ::getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit small{4096, usual.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &small);
    read(77);
    ::setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_TRUE(publishes_nothing());
  });
}

TEST(Activity, AQuantileIsTheLimitOfItsBucket) {
  Histogram histogram{};
  EXPECT_EQ(stats::quantile_limit(histogram, 0.5), std::nullopt);
  histogram[3] = 98;
  histogram[10] = 2;
  EXPECT_EQ(stats::quantile_limit(histogram, 0.5), 15);
  EXPECT_EQ(stats::quantile_limit(histogram, 0.99), 2047);
}

TEST(Activity, AProcessThatTookOverAnIdHasGainedAllThatItHas) {
  const auto with_bytes = [](std::uint64_t bytes) { return stats::CounterRow{{.bytes = bytes}}; };
  const stats::ProcessList earlier{.processes = {{.id = 7, .rows = {with_bytes(100)}}}};
  EXPECT_EQ(stats::gain_since(earlier, 7, with_bytes(130)).bytes, 30);
  EXPECT_EQ(stats::gain_since(earlier, 7, with_bytes(40)).bytes, 40);
  EXPECT_EQ(stats::gain_since(earlier, 8, with_bytes(130)).bytes, 130);
}

std::optional<NvidiaFs> module_with(std::string_view stats) {
  const Folder machine;
  machine.write("proc/driver/nvidia-fs/stats", stats);
  return stats::read_nvidia_fs(platform::SystemFiles{machine.path()});
}

TEST(NvidiaFsCounters, AreReadUnderTheirOwnNames) {
  const auto found = module_with(
      "GDS Version: 1.15.1.6\nNVFS statistics(ver: 4.0)\n"
      "IO stats: Enabled, peer IO stats: Disabled\n\nActive Process: 3\r\n"
      "Reads\t\t\t: n=91 ok=90 err=1 readMiB=720\n"
      "Reads\t\t\t: Bandwidth(MiB/s)=6100 Avg-Latency(usec)=310\n"
      "GPU 0000:3b:00.0  uuid:0-1 : Registered_MiB=64 cross_root_port(%)=25\n");
  ASSERT_TRUE(found);
  EXPECT_EQ(found->counters, (NvidiaFs::Numbers{{"active_process", 3},
                                                {"reads_n", 91},
                                                {"reads_ok", 90},
                                                {"reads_err", 1},
                                                {"reads_readmib", 720},
                                                {"reads_bandwidth_mib_s", 6100},
                                                {"reads_avg_latency_usec", 310}}));
  EXPECT_EQ(found->gpus.at("0000:3b:00.0"),
            (NvidiaFs::Numbers{{"registered_mib", 64}, {"cross_root_port", 25}}));
  EXPECT_TRUE(found->notes.empty());

  const std::string text = stats::prometheus_text({}, found);
  EXPECT_NE(text.find("\nheadrace_nvidia_fs{counter=\"reads_readmib\"} 720\n"), text.npos);
  EXPECT_NE(text.find("{pci_address=\"0000:3b:00.0\",counter=\"registered_mib\"} 64\n"), text.npos);
}

TEST(NvidiaFsCounters, ThatAreOffAreMissingAndNotZero) {
  const auto found = module_with("IO stats: Disabled, peer IO stats: Disabled\nReads : err=0\n");
  EXPECT_FALSE(found.value().counters.contains("reads_n"));
  EXPECT_NE(found.value().notes.at(0).find("rw_stats_enabled"), std::string::npos);
}

TEST(NvidiaFsCounters, ThatAreGarbledAreUnknown) {
  EXPECT_FALSE(stats::read_nvidia_fs(platform::SystemFiles{Folder{}.path()}));
  for (const char* text :
       {"", ":", "GPU :", "\xff\xfe=:=", "Reads: n=-1 ok=99999999999999999999"}) {
    const auto found = module_with(text);
    EXPECT_TRUE(found.value().counters.empty());
    EXPECT_NE(found.value().notes.at(0).find("unknown"), std::string::npos);
  }
}

}  // namespace
}  // namespace headrace::cli
