// Reads a file in parts on two streams, so that the GPU works on one part while the next is read.
// The work here is the checksum kernel; launch your own on `stream.native_handle()`.
// Usage: overlap_on_streams PATH

#include <array>
#include <cstdint>
#include <iostream>
#include <optional>

#include <headrace/headrace.hpp>

namespace hr = headrace;

namespace {

constexpr std::uint64_t part_size = 4 << 20;

struct Track {
  hr::Stream stream;
  hr::Buffer memory;
  std::optional<hr::Transfer> read{};
};

}  // namespace

int main(int argc, char** argv) try {
  const hr::Device device = hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host();
  const hr::File file{argc > 1 ? argv[1] : argv[0]};
  std::array tracks{Track{hr::Stream{device}, {part_size, device}},
                    Track{hr::Stream{device}, {part_size, device}}};
  const auto queue_read = [&](std::uint64_t part) {
    Track& track = tracks.at(part % 2);
    track.read =
        file.read_async(track.memory, part * part_size, {.stream = track.stream, .enqueue = true});
  };

  queue_read(0);
  for (std::uint64_t part = 0; part * part_size < file.size(); ++part) {
    queue_read(part + 1);
    const Track& track = tracks.at(part % 2);
    // The kernel is queued behind the read: the stream puts them in order, not the host.
    const auto bytes = track.memory.span().first(track.read.value().progress().total_bytes);
    const std::uint32_t checksum = hr::crc32c(bytes, track.stream);
    track.read.value().wait();  // The kernel runs even after a failed read, which throws here.
    std::cout << "CRC-32C " << std::hex << checksum << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
