// Loads a file into GPU memory, and prints the routes that it took. Usage: read_file PATH

#include <iostream>

#include <headrace/headrace.hpp>

namespace hr = headrace;

int main(int argc, char** argv) try {
  const hr::File file{argc > 1 ? argv[1] : argv[0]};
  hr::Buffer memory{file.size(), hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host()};
  const hr::Report report = file.read(memory);
  for (const auto& [route, bytes] : report.routes)
    std::cout << bytes << " bytes by " << route << '\n';
  std::cout << "CRC-32C " << std::hex << hr::crc32c(memory) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
