// Host twins of the built-in kernels.

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "cuda/kernels/parameters.hpp"
#include "fake/state.hpp"
#include "support/reference_crc.hpp"

struct CUmod_st {};

struct CUfunc_st {
  std::string_view name;
  std::function<void()> (*bind)(const void* parameters, unsigned blocks);
};

namespace fake {
namespace {

using namespace headrace::cuda;

std::uint32_t remainder_of(Address begin, Address end) {
  return begin >= end ? 0 : support::crc_update(0, {resolve(begin, end - begin), end - begin});
}

void run_crc32c(const Crc32cParameters& parameters, unsigned blocks) {
  auto* const results = reinterpret_cast<std::uint32_t*>(
      resolve(parameters.results, (blocks + 1) * sizeof(std::uint32_t)));
  const Address tile = Address{parameters.rounds_per_tile} * crc32c_round_size;
  for (unsigned block = 0; block < blocks; ++block) {
    const Address end = parameters.tail - ((blocks - 1 - block) * tile);
    results[block] = remainder_of(std::max(parameters.begin, end - tile), end);
  }
  results[blocks] = remainder_of(parameters.tail, parameters.end);
}

void run_repack(const RepackParameters& parameters, unsigned blocks) {
  const auto* const groups =
      reinterpret_cast<const RowGroup*>(resolve(parameters.groups, blocks * sizeof(RowGroup)));
  for (const RowGroup& group : std::span{groups, blocks}) {
    for (Address row = 0; row < group.count; ++row) {
      std::byte* const apart = resolve(group.memory + (row * group.stride), group.length);
      std::byte* const dense =
          resolve(parameters.packed + group.packed_offset + (row * group.length), group.length);
      std::memcpy(parameters.is_unpacking ? apart : dense, parameters.is_unpacking ? dense : apart,
                  group.length);
    }
  }
}

template <typename Parameters, void (*Run)(const Parameters&, unsigned)>
std::function<void()> bind(const void* parameters, unsigned blocks) {
  return [copy = *static_cast<const Parameters*>(parameters), blocks] { Run(copy, blocks); };
}

}  // namespace
}  // namespace fake

using namespace fake;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(__func__, Needs::context, [&](Lock& lock) {
    static CUmod_st only;
    if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
    wait_for_all_exclusively(lock);
    *module = &only;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  static std::array twins{CUfunc_st{"headrace_crc32c", bind<Crc32cParameters, run_crc32c>},
                          CUfunc_st{"headrace_repack", bind<RepackParameters, run_repack>}};
  *function = std::ranges::find(twins, name, &CUfunc_st::name);
  return *function == twins.end() ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*grid_y*/,
                        unsigned /*grid_z*/, unsigned /*threads*/, unsigned /*block_y*/,
                        unsigned /*block_z*/, unsigned /*shared*/, CUstream stream,
                        void** arguments, void** /*extra*/) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
    return push(stream, {{}, function->bind(arguments[0], blocks)});
  });
}
