// One program has all the targets, which compile and lint much faster together.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string_view>

#include <headrace/error.hpp>

#include "fuzz.hpp"

namespace {

using Target = void (*)(std::string_view);

Target chosen_target() {
  using namespace headrace;
  const std::map<std::string_view, Target> targets{
      {"codec", fuzz_codec},
      {"cubin", fuzz_cubin},
      {"distcp", fuzz_distcp},
      {"fatbin", fuzz_fatbin},
      {"hrz", fuzz_hrz},
      {"http_reply", fuzz_http_reply},
      {"npy", fuzz_npy},
      {"pickle", fuzz_pickle},
      {"ptx", fuzz_ptx},
      {"pytorch", fuzz_pytorch},
      {"safetensors", fuzz_safetensors},
      {"shard_index", fuzz_shard_index},
      {"url", fuzz_url},
      {"zip", fuzz_zip},
  };
  const char* const name = std::getenv("HEADRACE_FUZZ_TARGET");
  if (name != nullptr && targets.contains(name)) return targets.at(name);
  std::fputs("Set HEADRACE_FUZZ_TARGET to the name of a target, such as npy.\n", stderr);
  std::_Exit(2);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  static const Target target = chosen_target();
  target({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const headrace::Error&) {
  return 0;
}
