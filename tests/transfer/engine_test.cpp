#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "support/accountant.hpp"
#include "support/test.hpp"
#include "support/turnstile.hpp"
#include "transfer/access.hpp"

namespace headrace::engine_test {
namespace {

using Engines = TargetTest;
INSTANTIATE_TEST_SUITE_P(On, Engines, TargetTest::targets(), TargetTest::name);

const Bytes& bytes() {
  static const Bytes shared = random_bytes(16 * mib, 8);
  return shared;
}

TEST_P(Engines, ServeManyThreadsAtOnce) {
  const File file = file_with(bytes());
  Buffer memory = poisoned(bytes().size(), target());
  {
    std::deque<std::jthread> threads;
    for (std::size_t start = 0; start < memory.size(); start += 2 * mib) {
      threads.emplace_back([&, start] {
        std::deque<Transfer> reads;
        for (std::size_t at = start; at < start + (2 * mib); at += 512 * kib) {
          file.read(memory.span().subspan(at, 1000), at);
          reads.push_back(
              file.read_async(memory.span().subspan(at + 1000, (512 * kib) - 1000), at + 1000));
        }
      });
    }
  }
  EXPECT_TRUE(same_bytes(download(memory), bytes()));
}

/// Holds each read and write until `expected` are in flight, and records who made them.
class Meeting {
 public:
  explicit Meeting(std::size_t expected) : expected_{expected} {}

  [[nodiscard]] const std::multiset<std::thread::id>& threads() const { return threads_; }
  [[nodiscard]] bool took_place() const { return took_place_; }

 private:
  std::size_t expected_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::multiset<std::thread::id> threads_;
  bool took_place_ = true;
  IoFaults faults_{[this](Call call, std::uint64_t /*offset*/) {
    if (call != Call::read && call != Call::write) return Fault{};
    std::unique_lock lock{mutex_};
    threads_.insert(std::this_thread::get_id());
    arrived_.notify_all();
    const auto is_over = [&] { return !took_place_ || threads_.size() >= expected_; };
    if (!arrived_.wait_for(lock, 10s, is_over)) took_place_ = false;
    return Fault{};
  }};
};

TEST_F(EngineTest, MoreCallersThanWorkersEachMoveTheirOwnRunInOneCall) {
  use_engine(Engine{{.threads = 1, .cache = Cache::bypass}});
  const File file = file_with(bytes(), Mode::update);
  Buffer memory = poisoned(bytes().size(), Device::host());
  for (const bool is_read : {true, false}) {
    const Meeting meeting{4};
    std::multiset<std::thread::id> callers;
    {
      std::deque<std::jthread> threads;
      for (std::size_t at = 0; at < memory.size(); at += 4 * mib) {
        const auto move = [&, at, run = memory.span().subspan(at, 4 * mib)] {
          EXPECT_EQ((is_read ? file.read(run, at) : file.write(run, at)).bytes, run.size());
        };
        callers.insert(threads.emplace_back(move).get_id());
      }
    }
    EXPECT_TRUE(meeting.took_place());
    EXPECT_EQ(meeting.threads(), callers);
    EXPECT_TRUE(same_bytes(download(memory), bytes()));
  }
}

TEST_F(EngineTest, ALoneCallerGetsTheWorkersHelp) {
  use_engine(Engine{{.threads = 4, .cache = Cache::bypass}});
  const File file = file_with(bytes());
  Buffer memory = poisoned(bytes().size(), Device::host());
  const Meeting meeting{4};
  file.read(memory);
  EXPECT_TRUE(meeting.took_place());
  EXPECT_EQ(std::set(meeting.threads().begin(), meeting.threads().end()).size(), 4);
  EXPECT_TRUE(same_bytes(download(memory), bytes()));
}

TEST_F(EngineTest, ACallerLeavesWhatNeedsBounceBuffersToTheWorkers) {
  use_engine(Engine{{.threads = 1, .cache = Cache::bypass}});
  const File file = file_with(bytes());
  Buffer memory = poisoned(4 * mib, Device::host());
  const Meeting meeting{1};
  file.read(memory, 1);
  EXPECT_FALSE(meeting.threads().empty());
  EXPECT_FALSE(meeting.threads().contains(std::this_thread::get_id()));
  EXPECT_TRUE(same_bytes(download(memory), part(bytes(), 1, memory.size())));
}

TEST_F(EngineTest, ReadsForACallerThatComputesLeaveItCpusHoweverManyTheyAre) {
  transfer::EngineSettings settings = detail::Access::runtime(engine()).settings;
  settings.budget.threads = 4;
  settings.budget.threads_beside_caller = 2;
  transfer::Runtime runtime{settings};
  const File file = file_with(bytes());
  Buffer memory = poisoned(bytes().size(), Device::host());
  const auto read_halves = [&](transfer::Caller caller) {
    std::vector<std::shared_ptr<transfer::Job>> jobs;
    for (const std::size_t at : {0 * mib, 8 * mib}) {
      transfer::Request request{
          Direction::read, {&detail::Access::source(file), 1}, runtime.ledger};
      request.set_range(memory.span().subspan(at, 8 * mib), at);
      jobs.push_back(runtime.start({&request, 1}, {.cache = Cache::bypass}, caller).front());
    }
    for (const auto& job : jobs) job->outcome().wait();
  };
  {
    std::atomic<int> reading = 0;
    const IoFaults slow_disk{[&](Call /*call*/, std::uint64_t /*offset*/) {
      EXPECT_LE(++reading, 2);
      std::this_thread::sleep_for(20ms);
      --reading;
      return Fault{};
    }};
    read_halves(transfer::Caller::computes);
  }
  EXPECT_TRUE(same_bytes(download(memory), bytes()));
  const Meeting meeting{4};
  read_halves(transfer::Caller::goes_on);
  EXPECT_TRUE(meeting.took_place());
}

TEST_P(Engines, LetASmallReadOvertakeALargeOneWhichCanThenBeCancelled) {
  use_engine(Engine{{.threads = 1}});
  const File file = file_with(bytes());
  Buffer large{bytes().size(), target()};
  Buffer small{100, target()};
  Turnstile turnstile;
  const Transfer slow = file.read_async(large);
  turnstile.await_arrival();
  const Transfer quick = file.read_async(small);
  turnstile.allow();
  EXPECT_EQ(quick.wait().bytes, 100);
  EXPECT_FALSE(slow.done());
  EXPECT_EQ(slow.progress().bytes, 4 * mib);
  EXPECT_EQ(slow.progress().total_bytes, 16 * mib);

  slow.cancel();
  turnstile.open();
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, "cancelled", [&] { slow.wait(); }));
  EXPECT_LE(slow.progress().bytes, 6 * mib);
  quick.cancel();
  EXPECT_EQ(quick.wait().bytes, 100);
}

TEST_P(Engines, EndALargeReadWhileTheNextOneWaitsForItsDisk) {
  use_engine(Engine{{.threads = 1}});
  const File file = file_with(bytes());
  std::vector<std::uint64_t> offsets(40, 0);
  offsets.back() = 2 * mib;  // Only the last task meets the turnstile.
  Buffer memory{2 * offsets.size() * 2 * mib, target()};
  const std::size_t half = memory.size() / 2;
  Turnstile turnstile;
  const Transfer cached =
      file.gather_async(memory.span().first(half), offsets, 2 * mib, {.cache = Cache::keep});
  turnstile.await_arrival();
  std::ranges::fill(offsets, 4 * mib);
  const Transfer stalled =
      file.gather_async(memory.span().last(half), offsets, 2 * mib, {.cache = Cache::bypass});
  turnstile.allow();
  EXPECT_TRUE(cached.wait_for(std::chrono::seconds{20}));
  EXPECT_FALSE(stalled.done());
  stalled.cancel();
  turnstile.open();
}

TEST_P(Engines, AndFilesAreKeptAliveByTheirTransfers) {
  Buffer memory{bytes().size(), target()};
  const auto path = folder().write("file", bytes());
  Turnstile turnstile;
  const Transfer read = File{path, Mode::read, Engine{}}.read_async(memory);
  std::filesystem::remove(path);
  turnstile.open();
  read.wait();
  EXPECT_TRUE(same_bytes(download(memory), bytes()));
}

TEST_P(Engines, CallBackOnceBeforeTheWaitEnds) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), target()};
  std::vector<std::string> calls;
  const TransferOptions options{
      .on_done = [&](const Report& report, const std::exception_ptr& error) {
        calls.push_back(error ? "failed" : std::to_string(report.bytes));
        if (!error) file.read(memory, 0);
      }};
  file.read(memory.span().first(5), 0, options);
  file.read_async(memory, bytes().size(), options).wait();
  const IoFaults faults{Call::read, EIO};
  EXPECT_TRUE(fails_with(ErrorCode::io, "read", [&] { file.read(memory, 0, options); }));
  EXPECT_EQ(calls, (std::vector<std::string>{"5", "0", "failed"}));
}

TEST_P(Engines, LetACallbackQueueATransferThatMustWait) {
  const File file = file_with(bytes());
  Buffer memory{100, target()};
  std::optional<Transfer> next;
  const auto start_next = [&](const Report&, const std::exception_ptr&) {
    next = file.read_async(memory, 0,
                           {.enqueue = true, .checksum = true, .on_done = [](const auto&...) {}});
  };
  file.read(memory, 0, {.on_done = start_next});
  EXPECT_TRUE(has_note(next->wait(), "the call waited"));
}

TEST_P(Engines, PassOnWhatACallbackThrows) {
  Buffer memory{10, target()};
  const auto throwing = [](const Report&, const std::exception_ptr&) {
    throw std::range_error{"mine"};
  };
  EXPECT_THROW(file_with(bytes()).read(memory, 0, {.on_done = throwing}), std::range_error);
}

TEST_P(Engines, MayBeLetGoOfInsideTheirOwnCallback) {
  Buffer memory{bytes().size(), target()};
  const auto path = folder().write("file", bytes());
  std::optional<Transfer> read;
  std::promise<std::uint64_t> result;
  Turnstile turnstile;
  read = File{path, Mode::read, Engine{}}.read_async(
      memory, 0, {.on_done = [&](const Report&, const std::exception_ptr&) {
        const std::uint64_t size = read->wait().bytes;
        read.reset();
        result.set_value(size);
      }});
  auto future = result.get_future();
  turnstile.open();
  EXPECT_EQ(future.get(), bytes().size());
}

TEST_P(Engines, CountOperationsBytesAndErrorsByRoute) {
  const File file = file_with(bytes(), Mode::update);
  Buffer memory{4096, target()};
  file.read(memory);
  file.read(memory.span().first(100));
  const IoFaults faults{Call::write, EIO};
  EXPECT_THROW(file.write(memory), Error);

  const std::vector<Counters> counters = engine().counters();
  ASSERT_EQ(counters.size(), 2);
  const Counters& reads = counters[0];
  EXPECT_EQ(to_string(reads.route), route_or_host("staged"));
  EXPECT_EQ(reads.device, target());
  EXPECT_EQ(reads.operations, 2);
  EXPECT_EQ(reads.bytes, 4196);
  EXPECT_EQ(reads.size_bytes[12], 1);
  EXPECT_EQ(reads.size_bytes[6], 1);
  EXPECT_EQ(std::reduce(reads.latency_nanoseconds.begin(), reads.latency_nanoseconds.end()), 2);
  EXPECT_EQ(counters[1].direction, Direction::write);
  EXPECT_EQ(counters[1].errors, 1);
  EXPECT_EQ(counters[1].bytes, 0);
}

std::uint64_t wakeups_of_engine_threads() {
  std::uint64_t total = 0;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::ifstream status{task.path() / "status"};
    std::string word;
    status >> word >> word;
    if (!word.starts_with("headrace-")) continue;
    for (std::uint64_t count = 0; status >> word;) {
      if (word.ends_with("ctxt_switches:") && status >> count) total += count;
    }
  }
  return total;
}

TEST_P(Engines, SleepWhenIdle) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), target()};
  file.read(memory);
  file.read(memory, 0,
            {.enqueue = true, .on_done = [](const Report&, const std::exception_ptr&) {}});
  bool has_slept = false;
  for (int tries = 0; tries < 50 && !has_slept; ++tries) {
    const std::uint64_t before = wakeups_of_engine_threads();
    std::this_thread::sleep_for(100ms);
    has_slept = before > 0 && wakeups_of_engine_threads() == before;
  }
  EXPECT_TRUE(has_slept);
}

TEST_F(GpuTest, AllStagingComesFromTheProgramsAllocatorAndStaysWithinTheLimit) {
  const auto accountant = std::make_shared<Accountant>();
  const File plain = file_with(bytes());
  Buffer memory = poisoned(2 * bytes().size(), gpu);
  {
    const Engine own{{.threads = 2, .staging_limit = 6 * mib, .allocator = accountant}};
    const File file{plain.path(), Mode::read, own};
    own.read({{Extent{&file, 0, 1024, memory.data(), bytes().size() / 1024, 1024, 2048}}});
    file.read(memory, 0, {.enqueue = true});
    file.read(memory.span().last(bytes().size()), 0, {.cache = Cache::bypass});
  }
  EXPECT_TRUE(same_bytes(download(memory.span().first(bytes().size())), bytes()));
  EXPECT_TRUE(same_bytes(download(memory.span().last(bytes().size())), bytes()));
  EXPECT_GT(accountant->total(MemoryKind::mapped), mib);
  EXPECT_LE(accountant->total(MemoryKind::mapped), 6 * mib);
  EXPECT_GT(accountant->total(MemoryKind::device), 0);
  EXPECT_TRUE(accountant->has_all_back());
}

TEST(Environment, SetsOptionsAndNamesWhatItCannotRead) {
  for (const auto& [name, value] : {std::pair{"HEADRACE_THREADS", "3"},
                                    {"HEADRACE_ROUTE", "cufile-compat"},
                                    {"HEADRACE_CACHE", "Bypass"},
                                    {"HEADRACE_LOG", "1"}}) {
    ::setenv(name, "16 or so", 1);
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, std::string{"'16 or so' as "} + name,
                           [] { (void)EngineOptions::from_environment(); }));
    ::setenv(name, value, 1);
  }
  const EngineOptions options = EngineOptions::from_environment();
  for (const char* name : {"HEADRACE_THREADS", "HEADRACE_ROUTE", "HEADRACE_CACHE", "HEADRACE_LOG"})
    ::unsetenv(name);
  EXPECT_EQ(options.threads, 3);
  EXPECT_EQ(options.route, Route::cufile_compat);
  EXPECT_EQ(options.cache, Cache::bypass);
  EXPECT_TRUE(options.log);
}

}  // namespace
}  // namespace headrace::engine_test
