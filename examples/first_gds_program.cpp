// The classic first program of GPUDirect Storage: fill a GPU buffer with 0xab, and write 16 MiB
// from its offset 0x1000 to the file's offset 0x2000. It takes GDS where that works, and runs
// everywhere. Usage: first_gds_program PATH

#include <iostream>

#include <headrace/headrace.hpp>

namespace hr = headrace;

int main(int argc, char** argv) try {
  const hr::Device device = hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host();
  hr::Buffer memory{0x1000 + (16 << 20), device};
  hr::fill(memory, 0xab);
  const hr::File file{argc > 1 ? argv[1] : "first.bin", hr::Mode::write};
  const hr::Report report = file.write(memory.span().subspan(0x1000), 0x2000, {.durable = true});
  for (const auto& [route, bytes] : report.routes)
    std::cout << bytes << " bytes by " << route << '\n';
  for (const auto& note : report.notes) std::cout << note << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
