// Goes through the rows of some .npy files in shuffled batches, as a training loop does.
// Usage: shuffled_batches PATTERN BATCH_SIZE

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>

namespace hr = headrace;

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument{"usage: shuffled_batches PATTERN BATCH_SIZE"};
  const hr::Device device = hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host();
  const std::vector<hr::StoredArray> arrays{hr::open_array(argv[1])};
  hr::BatchStream stream =
      hr::batches(arrays, {.size = std::stoull(argv[2]), .shuffle = true, .device = device});

  for (std::uint64_t epoch = 0; epoch < 2; ++epoch) {
    stream.seek({.epoch = epoch});
    while (const auto batch = stream.next()) {
      std::cout << "rows";
      for (const std::uint64_t row : batch->rows) std::cout << ' ' << row;
      std::cout << ": CRC-32C " << std::hex << hr::crc32c(batch->memory[0]) << std::dec << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
