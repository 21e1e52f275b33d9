// Modules, functions and launches. A kernel runs as its host twin, and one that has none fails.

#include <cxxabi.h>
#include <elf.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "fake/state.hpp"
#include "fake/twins.hpp"

struct CUfunc_st {
  const fake::Twin* twin = nullptr;
  int device = 0;
  int shared_bytes = 48 * 1024;
};

struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
  std::vector<std::uintptr_t> variables;
};

namespace fake {
namespace {

constexpr int max_threads = 1024;

/// The driver owns them, so those left at the exit are no leak.
std::set<CUmodule>& modules() {
  static auto* const all = new std::set<CUmodule>;
  return *all;
}

/// As a GPU of compute capability 8 under the driver of CUDA 12.0 would judge it.
CUresult judge(const char* image) {
  if (std::string_view{image}.starts_with("\x50\xed\x55\xba")) return CUDA_SUCCESS;
  if (std::string_view{image}.starts_with(ELFMAG)) {
    Elf64_Ehdr header;
    std::memcpy(&header, image, sizeof header);
    const unsigned chip = header.e_flags >> (header.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
    return chip == 80 ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
  }
  const char* const version = std::strstr(image, ".version ");
  const char* const target = std::strstr(image, ".target sm_");
  if (version == nullptr || target == nullptr) return CUDA_ERROR_INVALID_IMAGE;
  if (std::strtod(version + 9, nullptr) > 8.0) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  return std::strtol(target + 11, nullptr, 10) > 80 ? CUDA_ERROR_INVALID_PTX : CUDA_SUCCESS;
}

const Twin* twin_of(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> text{
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free};
  std::string_view name = text ? text.get() : symbol;
  if (name.starts_with("void ")) name.remove_prefix(5);
  for (const auto twins : {built_in_twins(), test_twins()}) {
    const auto twin = std::ranges::find(twins, name.substr(0, name.find('(')), &Twin::name);
    if (twin != twins.end()) return &*twin;
  }
  return nullptr;
}

}  // namespace
}  // namespace fake

using namespace fake;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(__func__, Needs::context, [&](Lock& lock) {
    if (const CUresult error = judge(static_cast<const char*>(image))) return error;
    wait_for_all_exclusively(lock);
    *module = *modules().insert(new CUmod_st).first;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned /*count*/,
                            CUjit_option* /*options*/, void** /*values*/) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
  return call(__func__, Needs::nothing, [&](Lock& lock) {
    wait_for_all_exclusively(lock);
    if (modules().erase(module) == 0) misuse("a module was unloaded twice");
    for (const std::uintptr_t start : module->variables) state().regions.erase(start);
    delete module;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call(__func__, Needs::context, [&](Lock&) {
    *function = &module->functions.try_emplace(name, twin_of(name), current_device()).first->second;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, std::size_t* size, CUmodule module,
                           const char* name) {
  return call(__func__, Needs::context, [&](Lock&) {
    const std::span<std::byte> bytes = test_variable(name);
    if (bytes.empty()) return CUDA_ERROR_NOT_FOUND;
    *size = bytes.size();
    *address = module->variables.emplace_back(new_address(*size));
    state().regions.emplace(*address, Region{Kind::device, current_device(), *size, bytes.data()});
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction /*function*/) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? max_threads : 0;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 16;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > shared_bytes_at_most) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    function->shared_bytes = value;
    return CUDA_SUCCESS;
  });
}

CUresult cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, CUfunction /*function*/,
                                          CUoccupancyB2DSize /*shared_of*/, std::size_t /*shared*/,
                                          int /*limit*/) {
  *blocks = 2;
  *threads = 768;
  return call(__func__, Needs::context, [](Lock&) { return CUDA_SUCCESS; });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction /*function*/,
                                                     int threads, std::size_t shared) {
  return call(__func__, Needs::context, [&](Lock&) {
    constexpr int warp = 32;
    constexpr int max_blocks = 32;
    *blocks =
        std::min({max_blocks, threads_per_multiprocessor / warp / ((threads + warp - 1) / warp),
                  shared_bytes_at_most / std::max(static_cast<int>(shared), 1)});
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void** /*extra*/) {
  return call(__func__, Needs::context, [&](Lock&) {
    const unsigned threads = block_x * block_y * block_z;
    if (std::min({grid_x, grid_y, grid_z, threads}) == 0 || threads > max_threads ||
        shared > static_cast<unsigned>(function->shared_bytes)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (function->device != current_device()) return CUDA_ERROR_INVALID_HANDLE;
    if (function->twin == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
    return push(stream, {{},
                         function->twin->bind(arguments, {grid_x, grid_y, grid_z},
                                              {block_x, block_y, block_z})});
  });
}
