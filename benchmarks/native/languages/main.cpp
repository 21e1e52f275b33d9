// Reads one cached file from C++, C and Rust. They take turns in one process, on one engine and
// into the same memory, since two processes differ by more than the 2% that is looked for. Usage:
// headrace_benchmark_languages RUST_LIBRARY SCRATCH_FILE DEVICE MIB SECONDS_PER_ROW

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>

namespace hr = headrace;

/// Opens the file, reads `size` bytes in calls of `piece`, and gives the bytes that were reported.
using Read = std::uint64_t(const char* path, void* memory, std::size_t size, std::size_t piece);
extern "C" Read read_from_c;

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

std::uint64_t read_from_cpp(const char* path, void* memory, std::size_t size, std::size_t piece) {
  const hr::File file{path};
  std::uint64_t bytes = 0;
  for (std::size_t at = 0; at < size; at += piece) {
    bytes += file.read({static_cast<std::byte*>(memory) + at, piece}, at).bytes;
  }
  return bytes;
}

Read* load_rust(const char* library) {
  void* const handle = ::dlopen(library, RTLD_NOW);
  void* const symbol = handle != nullptr ? ::dlsym(handle, "read_from_rust") : nullptr;
  if (symbol == nullptr) throw std::runtime_error{::dlerror()};
  return reinterpret_cast<Read*>(symbol);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

struct Workload {
  const char* path;
  std::span<std::byte> memory;
  std::size_t piece;
  std::uint32_t crc32c;
};

double seconds_of(Read* read, const Workload& work) {
  hr::fill(work.memory, 0);
  const auto start = Clock::now();
  const std::uint64_t bytes = read(work.path, work.memory.data(), work.memory.size(), work.piece);
  const Seconds taken = Clock::now() - start;
  if (bytes != work.memory.size() || hr::crc32c(work.memory) != work.crc32c) {
    throw std::runtime_error{"a contender delivered wrong bytes"};
  }
  return taken.count();
}

/// A share is the median of the rounds' own, and rounds go through every order of the contenders.
void print_row(const std::array<Read*, 3>& contenders, const Workload& work, Seconds budget) {
  std::array<std::vector<double>, 3> speeds;
  std::array<std::vector<double>, 3> shares;
  seconds_of(contenders[0], work);
  for (const auto start = Clock::now(); speeds[0].empty() || Clock::now() - start < budget;) {
    std::array<std::size_t, 3> order{0, 1, 2};
    do {
      for (const std::size_t who : order) {
        speeds[who].push_back(static_cast<double>(work.memory.size()) /
                              seconds_of(contenders[who], work));
      }
      for (const std::size_t who : order)
        shares[who].push_back(speeds[who].back() / speeds[0].back());
    } while (std::ranges::next_permutation(order).found);
  }
  std::printf("%12zu %8zu %10.2f %7.1f%% %7.1f%%\n", work.piece >> 10, speeds[0].size(),
              median(speeds[0]) / 1e9, 100 * median(shares[1]), 100 * median(shares[2]));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6)
    throw std::runtime_error{"give RUST_LIBRARY SCRATCH_FILE DEVICE MIB SECONDS_PER_ROW"};
  const std::array<Read*, 3> contenders{read_from_cpp, read_from_c, load_rust(argv[1])};
  const char* const path = argv[2];
  const std::size_t size = std::max(std::stoul(argv[4]), 1UL) << 20;
  hr::Buffer memory{size, hr::Device::parse(argv[3])};

  std::vector<std::uint64_t> words(size / sizeof(std::uint64_t));
  std::ranges::generate(words, std::mt19937_64{});
  const std::span content = std::as_bytes(std::span{words});
  hr::File{path, hr::Mode::write}.write(content, 0, {.cache = hr::Cache::keep, .durable = true});

  std::printf("KiB per call   rounds   C++ GB/s        C     Rust\n");
  for (const std::size_t piece : {size, std::size_t{1} << 20, std::size_t{4} << 10}) {
    // Short rounds keep the contenders close in time.
    const std::size_t part = std::min(size, piece * 64);
    print_row(contenders, {path, memory.span().first(part), piece, hr::crc32c(content.first(part))},
              Seconds{std::stod(argv[5])});
  }
  std::filesystem::remove(path);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
