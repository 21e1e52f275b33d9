// Host twins of the built-in kernels.

#include <array>
#include <cstring>

#include "cuda/kernels/parameters.hpp"
#include "fake/state.hpp"
#include "fake/twins.hpp"
#include "support/reference_crc.hpp"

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
    const CheckedConversion<> checked{run.conversion};
    for (std::size_t i = 0; i < run.count; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, stored + (i * from_size), from_size);
      const Converted result = parameters.overflows != 0
                                   ? checked.exact(bits)
                                   : Converted{convert(run.conversion, bits), false};
      if (result.overflows) {
        *resolve(parameters.overflows + static_cast<Address>(&run - runs), 1) = std::byte{1};
      }
      const auto place = static_cast<Address>(parameters.order.place_of(run.first_index + i));
      std::memcpy(resolve(run.origin + (place * to_size), to_size), &result.bits, to_size);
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
std::function<void()> bind(void** arguments, Triple grid, Triple /*block*/) {
  return [copy = *static_cast<const Parameters*>(arguments[0]), grid] { Run(copy, grid.x); };
}

}  // namespace

std::span<const Twin> built_in_twins() {
  static constexpr std::array twins{Twin{"headrace_convert", bind<ConvertParameters, run_convert>},
                                    Twin{"headrace_crc", bind<CrcParameters, run_crc>},
                                    Twin{"headrace_repack", bind<RepackParameters, run_repack>}};
  return twins;
}

}  // namespace fake
