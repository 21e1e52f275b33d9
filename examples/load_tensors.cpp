// What an inference engine does at its start: it lists a model from the headers alone, lays the
// weights out in memory of its own, and loads its slice of each on its own stream.
//
// Usage: load_tensors MODEL [RANK RANKS]

#include <cstdint>
#include <exception>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>

namespace hr = headrace;

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 4) throw std::invalid_argument{"usage: load_tensors MODEL [RANK RANKS]"};
  const std::int64_t rank = argc == 4 ? std::stoll(argv[2]) : 0;
  const std::int64_t ranks = argc == 4 ? std::stoll(argv[3]) : 1;
  if (rank < 0 || rank >= ranks) throw std::invalid_argument{"RANK must be from 0 and below RANKS"};
  const hr::Device device = hr::gpu_count() > 0 ? hr::Device::cuda(0) : hr::Device::host();

  // This rank takes some columns of each matrix, and runs in bfloat16.
  const hr::Model model{argv[1]};
  std::vector<hr::TensorRead> reads;
  for (const hr::TensorInfo& tensor : model.tensors()) {
    hr::TensorRead& read = reads.emplace_back(hr::TensorRead{.name = tensor.name});
    if (tensor.dtype == hr::DType::float32) read.dtype = hr::DType::bfloat16;
    if (tensor.shape.size() != 2) continue;
    const auto columns = static_cast<std::int64_t>(tensor.shape[1]);
    read.slice = {hr::Ellipsis{}, hr::Range{columns * rank / ranks, columns * (rank + 1) / ranks}};
  }

  // Any pointers will do, such as parts of the engine's own arena, and so will any cudaStream_t,
  // through StreamView::from_native_handle.
  std::vector<hr::Buffer> weights;
  for (hr::TensorRead& read : reads) {
    const std::uint64_t bytes = hr::bytes_of(model.at(read.name), read.slice, read.dtype);
    read.memory = weights.emplace_back(bytes, device);
  }
  const hr::Stream stream{device};
  const hr::Report report = model.load(reads, {.stream = stream});

  std::cout << "read " << report.bytes << " bytes\n" << std::hex << std::setfill('0');
  for (const hr::TensorRead& read : reads) {
    std::cout << std::setw(8) << hr::crc32c(read.memory, stream) << ' ' << read.name << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
