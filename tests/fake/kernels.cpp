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

void run_crc(const CrcParameters& parameters, unsigned blocks) {
  auto* const tiles =
      reinterpret_cast<CrcTile*>(resolve(parameters.tiles, blocks * sizeof(CrcTile)));
  const bool is_zip = parameters.polynomial == headrace::base::crc::Polynomial::zip;
  for (CrcTile& tile : std::span{tiles, blocks}) {
    const std::span bytes{resolve(tile.begin, tile.length), tile.length};
    tile.remainder = is_zip ? support::crc_update<support::zip_polynomial>(0, bytes)
                            : support::crc_update(0, bytes);
  }
}

void run_convert(const ConvertParameters& parameters, unsigned blocks) {
  const auto* const runs =
      reinterpret_cast<const NumberRun*>(resolve(parameters.runs, blocks * sizeof(NumberRun)));
  for (const NumberRun& run : std::span{runs, blocks}) {
    const std::size_t from_size = size_of(run.conversion.from);
    const std::size_t to_size = size_of(run.conversion.to);
    const std::byte* const stored = resolve(run.stored, run.count * from_size);
    for (std::size_t i = 0; i < run.count; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, stored + (i * from_size), from_size);
      bits = convert(run.conversion, bits);
      const auto place = static_cast<Address>(parameters.order.place_of(run.first_index + i));
      std::memcpy(resolve(run.origin + (place * to_size), to_size), &bits, to_size);
    }
  }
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
  static std::array twins{CUfunc_st{"headrace_convert", bind<ConvertParameters, run_convert>},
                          CUfunc_st{"headrace_crc", bind<CrcParameters, run_crc>},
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
