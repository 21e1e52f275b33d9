// What the counters cost of a warm read. Exits with 1 if that is 1% or more for any size.
//
//   headrace_benchmark_counters FOLDER [DEVICE [SIZE...]]
//
// Two runs of a read differ by more than 1% by themselves, so comparing one that counts with one
// that does not could never fail. Instead this times the engine's own counting, with its two looks
// at the clock, and charges the read for as many operations as it counted. All the threads of the
// read count at once on one row with nothing in between, which is the worst that they can meet.

#include <algorithm>
#include <barrier>
#include <thread>
#include <vector>

#include <fmt/core.h>

#include <headrace/headrace.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "bench/trial.hpp"
#include "storage/local/temporary_files.hpp"
#include "test_data.hpp"
#include "transfer/counters/table.hpp"

namespace {

using namespace headrace;
using base::Clock;

constexpr double target_share = 0.01;
constexpr int rounds = 9;

/// What one operation's counting takes a thread, while `threads` do nothing else.
double seconds_per_count(unsigned threads, Device device) {
  constexpr int counts = 50'000;
  transfer::DeviceCounters counters{device};
  std::vector<double> seconds(threads);
  std::barrier ready{threads};
  std::vector<std::jthread> team;
  for (double& own : seconds) {
    team.emplace_back([&] {
      ready.arrive_and_wait();
      const auto start = Clock::now();
      for (int i = 0; i < counts; ++i) {
        counters.count(Route::staged, Direction::read, base::mib, Clock::now());
      }
      own = base::seconds_since(start) / counts;
    });
  }
  team.clear();
  return std::ranges::max(seconds);
}

std::uint64_t operations_of(const Engine& engine) {
  std::uint64_t operations = 0;
  for (const Counters& row : engine.counters()) operations += row.operations;
  return operations;
}

File file_with(std::span<const std::byte> bytes, const std::filesystem::path& folder,
               const Engine& engine) {
  const storage::ScratchName scratch{folder};
  File{scratch.path(), Mode::update, engine}.write(bytes, 0, {.cache = Cache::keep});
  return File{scratch.path(), Mode::read, engine};
}

/// Gives whether the target is met.
bool measure(const std::filesystem::path& folder, Device device, std::size_t size) {
  const Engine engine;
  std::vector<std::byte> bytes(size);
  cli::fill_random(bytes, size);
  const File file = file_with(bytes, folder, engine);
  Buffer memory{size, device};
  file.read(memory);

  const std::size_t reads = std::clamp<std::size_t>(256 * base::mib / size, 1, 5000);
  std::vector<double> read_seconds;
  std::vector<double> counting_seconds;
  std::uint64_t operations = 0;
  for (int round = 0; round < rounds; ++round) {
    fill(memory, 0);
    const std::uint64_t before = operations_of(engine);
    const auto start = Clock::now();
    for (std::size_t i = 0; i < reads; ++i) file.read(memory);
    read_seconds.push_back(base::seconds_since(start) / static_cast<double>(reads));
    operations = (operations_of(engine) - before) / reads;
    cli::require(operations > 0, "the reads were not counted");
    const auto threads = std::min<std::uint64_t>(operations, engine.options().threads);
    counting_seconds.push_back(seconds_per_count(static_cast<unsigned>(threads), device) *
                               static_cast<double>(base::divide_up(operations, threads)));
  }
  cli::require_bytes("what was read", memory, bytes);

  const double read = cli::bench::median(read_seconds);
  const double counting = cli::bench::median(counting_seconds);
  const bool is_met = counting < target_share * read;
  fmt::print("{:>10} {:>11} {:>10.2f} {:>14.3f} {:>7.3f}%  {}\n", size, operations, read * 1e6,
             counting * 1e6, 100 * counting / read, is_met ? "met" : "MISSED");
  return is_met;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  cli::require(!words.empty(), "usage: headrace_benchmark_counters FOLDER [DEVICE [SIZE...]]");
  const Device device = Device::parse(words.size() > 1 ? words[1] : "cuda");
  std::vector<std::string> sizes{"256MiB", "1MiB", "4KiB"};
  if (words.size() > 2) sizes.assign(words.begin() + 2, words.end());
  cli::require(transfer::published_counters(device) != nullptr,
               "counters cannot be published here, so half of their cost would go unmeasured");

  fmt::print("Warm reads into {}; medians of {} rounds\n", to_string(device), rounds);
  fmt::print("     bytes  operations  read (us)  counting (us)    share  under 1%\n");
  bool are_all_met = true;
  for (const std::string& text : sizes) {
    const std::uint64_t size = base::parse_size(text);
    cli::require(size > 0, "a size must not be 0");
    are_all_met &= measure(words[0], device, size);
  }
  return are_all_met ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
