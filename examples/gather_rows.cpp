// Gathers rows of 512 bytes from a table on disk into one GPU buffer, as for an embedding look-up.
// Usage: gather_rows PATH ROW...

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>

namespace hr = headrace;

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument{"usage: gather_rows PATH ROW..."};
  constexpr std::uint64_t row_size = 512;
  std::vector<std::uint64_t> offsets;
  for (int i = 2; i < argc; ++i) offsets.push_back(std::stoull(argv[i]) * row_size);

  const hr::Device device = hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host();
  hr::Buffer rows{offsets.size() * row_size, device};
  hr::File{argv[1]}.gather(rows, offsets, row_size);
  std::cout << "CRC-32C " << std::hex << hr::crc32c(rows) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
