#include "bench/hardware_limits.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>

#include <headrace/buffer.hpp>

#include "base/clock.hpp"
#include "bench/trial.hpp"
#include "test_data.hpp"

namespace headrace::cli::bench {
namespace {

double direct_seconds(const storage::OpenFile& file, std::uint64_t size, Direction direction) {
  constexpr unsigned threads = 16;
  // In a small file too, every thread must have a request in flight.
  const std::size_t step =
      std::clamp<std::uint64_t>(std::bit_floor(size / threads), storage::block_size, 4 * base::mib);
  Buffer memory = direct_io_buffer(threads * step);
  return time_in_parallel(threads, size, step, [&](unsigned thread, storage::Range range) {
    move_plainly(file, direction, range, &memory.span()[thread * step], true);
  });
}

class PlainReads final : public Channel {
 public:
  PlainReads(const storage::OpenFile& file, std::byte* memory, bool is_direct)
      : file_{&file}, memory_{memory}, is_direct_{is_direct} {}

  void move(std::span<const Io> batch) override {
    move_plainly(*file_, Direction::read, batch.front().range, memory_, is_direct_);
  }

 private:
  const storage::OpenFile* file_;
  std::byte* memory_;
  bool is_direct_;
};

}  // namespace

double link_speed(Device device, std::uint64_t size) {
  // Two streams of large copies keep PCIe busy. A larger source would be read from main memory,
  // while the engine's staging buffers are read from the CPU's cache.
  constexpr std::size_t piece = 16 * base::mib;
  const Buffer source = direct_io_buffer(piece, device);
  Buffer destination{2 * piece, device};
  const std::array streams{Stream{device}, Stream{device}};
  const auto seconds_for = [&](std::uint64_t copies) {
    const auto start = base::Clock::now();
    for (std::uint64_t i = 0; i < copies; ++i) {
      copy(destination.span().subspan(i % 2 * piece), source, streams[i % 2]);
    }
    for (const Stream& stream : streams) stream.synchronize();
    return base::seconds_since(start);
  };
  seconds_for(4);
  const std::uint64_t copies = std::max<std::uint64_t>(size / piece, 16);
  return static_cast<double>(copies * piece) / seconds_for(copies);
}

double page_cache_speed(const storage::OpenFile& file, std::uint64_t size, unsigned threads) {
  constexpr std::size_t step = 256 * base::kib;
  Buffer memory = direct_io_buffer(threads * step);
  return static_cast<double>(size) /
         time_in_parallel(threads, size, step, [&](unsigned thread, storage::Range range) {
           file.read_fully({range.offset, &memory.span()[thread * step], range.length});
         });
}

double disk_read_speed(const storage::OpenFile& file, std::uint64_t size) {
  size = base::align_down(size, storage::block_size);
  return static_cast<double>(size) / direct_seconds(file, size, Direction::read);
}

double disk_write_speed(const storage::OpenFile& file, std::uint64_t size) {
  size = base::align_down(size, storage::block_size);
  ::fallocate(file.buffered().get(), 0, 0, static_cast<off_t>(size));
  const double writing = direct_seconds(file, size, Direction::write);
  const auto start = base::Clock::now();
  sync_file(file);
  return static_cast<double>(size) / (writing + base::seconds_since(start));
}

double random_read_speed(const storage::OpenFile& file, std::uint64_t size, const Workload& reads,
                         double seconds) {
  const bool is_direct = reads.state == CacheState::cold;
  Buffer memory = direct_io_buffer(reads.threads * reads.request_size);
  // Other offsets each time, since the drive may have cached the last ones.
  const auto seed = static_cast<std::uint64_t>(base::Clock::now().time_since_epoch().count());
  std::vector<Worker> workers;
  for (const storage::Range share : share_out({0, size}, reads.request_size, reads.threads)) {
    std::byte* const own = &memory.span()[workers.size() * reads.request_size];
    const Pattern pattern{.region = share,
                          .sizes = {reads.request_size},
                          .is_random = true,
                          .seed = seed + workers.size()};
    const auto open = [&, own] { return std::make_unique<PlainReads>(file, own, is_direct); };
    workers.push_back({.patterns = {pattern}, .open = open});
  }
  const Duration duration{.seconds = seconds, .loops = !is_direct};
  return sum(run_trial(workers, duration).workers).bytes_per_second();
}

}  // namespace headrace::cli::bench
