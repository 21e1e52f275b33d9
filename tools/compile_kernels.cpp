// Compiles the built-in kernels with NVRTC, and writes them out as the C++ source that defines
// `kernel_images`. Usage: compile_kernels SOURCE INCLUDE_FOLDER OUTPUT ARCHITECTURE...

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <nvrtc.h>

namespace {

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) throw std::runtime_error{nvrtcGetErrorString(result)};
}

/// The architectures that are wanted, without those that this NVRTC lacks.
std::vector<int> architectures(std::span<char*> wanted) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> supported(static_cast<std::size_t>(count));
  check(nvrtcGetSupportedArchs(supported.data()));
  std::vector<int> chosen;
  for (const char* number : wanted) {
    const int architecture = std::stoi(number);
    if (std::ranges::count(supported, architecture) > 0) chosen.push_back(architecture);
  }
  return chosen;
}

template <typename GetSize, typename Get>
std::string fetch(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

std::string compile(const std::string& source, const std::string& include_folder, int architecture,
                    bool is_ptx) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "built_in.cu", 0, nullptr, nullptr));
  const std::string target = fmt::format("-arch={}_{}", is_ptx ? "compute" : "sm", architecture);
  const std::string include = "-I" + include_folder;
  const std::array options{target.c_str(), include.c_str(), "-std=c++20", "-default-device"};
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    throw std::runtime_error{fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog)};
  }
  std::string image = is_ptx ? fetch(program, nvrtcGetPTXSize, nvrtcGetPTX)
                             : fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
  check(nvrtcDestroyProgram(&program));
  return image;
}

std::string as_literal(const std::string& bytes) {
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    text += fmt::format("{}{},", i % 24 == 0 ? "\n" : "", static_cast<unsigned char>(bytes[i]));
  }
  return text;
}

std::string generate(const std::string& source, const std::string& include_folder,
                     const std::vector<int>& chosen) {
  std::string arrays;
  std::string entries;
  const auto add = [&](int architecture, bool is_ptx) {
    const std::string name = fmt::format("{}_{}", is_ptx ? "ptx" : "cubin", architecture);
    arrays += fmt::format("alignas(16) static const unsigned char {}[] = {{{}}};\n", name,
                          as_literal(compile(source, include_folder, architecture, is_ptx)));
    entries +=
        fmt::format("{{{}, {}, {}, {}}},\n", architecture / 10, architecture % 10, is_ptx, name);
  };
  if (chosen.empty()) throw std::runtime_error{"this NVRTC knows none of the wanted GPUs"};
  for (const int architecture : chosen) add(architecture, false);
  add(chosen.back(), true);
  return fmt::format(R"(#include "cuda/kernels.hpp"
namespace headrace::cuda {{
{}static const KernelImage images[] = {{
{}}};
std::span<const KernelImage> kernel_images() noexcept {{ return images; }}
}}
)",
                     arrays, entries);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5) {
    throw std::runtime_error{"usage: compile_kernels SOURCE INCLUDE_FOLDER OUTPUT ARCHITECTURE..."};
  }
  const std::ifstream input{argv[1]};
  std::ostringstream source;
  if (!(source << input.rdbuf())) throw std::runtime_error{"cannot read the source"};
  const std::string text = generate(source.str(), argv[2], architectures({argv + 4, argv + argc}));
  if (!(std::ofstream{argv[3]} << text << std::flush)) throw std::runtime_error{"cannot write"};
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "compile_kernels: %s\n", error.what());
  return 1;
}
