#include "compute/kernels/nvrtc.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "base/shared_library.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"

namespace headrace::compute {
namespace {

namespace fs = std::filesystem;

// The prelude declares what nvcc declares implicitly. libcu++ defines some of these macros again,
// which would be warning 47, and has the same integer types.
constexpr auto headers = std::to_array<BuiltInHeader>({
    {prelude, R"(#pragma nv_diag_suppress 47
#include <limits.h>
#include <math.h>
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
template <typename> __global__ void headrace_type_of() {}
#include <headrace_definitions.h>
)"},
    {"assert.h", ""},
    {"cassert", ""},
    {"cfloat", "#include <float.h>\n"},
    {"climits", ""},
    {"cmath", R"(namespace std {
using ::abs; using ::acos; using ::asin; using ::atan; using ::atan2; using ::ceil; using ::cos;
using ::cosh; using ::erf; using ::exp; using ::exp2; using ::fabs; using ::floor; using ::fma;
using ::fmax; using ::fmin; using ::fmod; using ::hypot; using ::isfinite; using ::isinf;
using ::isnan; using ::log; using ::log10; using ::log2; using ::pow; using ::round; using ::sin;
using ::sinh; using ::sqrt; using ::tan; using ::tanh; using ::trunc;
}
)"},
    {"cstddef", "namespace std { using ::ptrdiff_t; using ::size_t; }\n"},
    {"cstdint", R"(#include <stdint.h>
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t;
}
)"},
    {"cstdio", "namespace std { using ::printf; }\n"},
    {"cstdlib", "#include <cstddef>\n"},
    {"cstring", "namespace std { using ::memcpy; using ::memset; }\n"},
    {"float.h", R"(#define FLT_EPSILON 0x1p-23f
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define DBL_EPSILON 0x1p-52
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
)"},
    {"limits.h", R"(#ifndef INT_MAX
#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffff
#define LONG_MAX 0x7fffffffffffffffL
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xffffffffffffffffUL
#define LLONG_MAX 0x7fffffffffffffffLL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 0xffffffffffffffffULL
#endif
)"},
    {"math.h", R"(#ifndef M_PI
#if __has_builtin(__builtin_bit_cast)
#define INFINITY (__builtin_bit_cast(float, 0x7f800000))
#define NAN (__builtin_bit_cast(float, 0x7fc00000))
#else  // An old NVRTC has no way to make them constant expressions.
#define INFINITY (__int_as_float(0x7f800000))
#define NAN (__int_as_float(0x7fc00000))
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL (double(INFINITY))
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_E 2.71828182845904523536
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_PI 3.14159265358979323846
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_SQRT1_2 0.70710678118654752440
#define M_SQRT2 1.41421356237309504880
#endif
)"},
    {"stdbool.h", ""},
    {"stddef.h", ""},
    {"stdint.h", R"(typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t, intptr_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t, uintptr_t;
#ifndef INT32_MAX
#define INT8_MAX SCHAR_MAX
#define INT8_MIN SCHAR_MIN
#define UINT8_MAX UCHAR_MAX
#define INT16_MAX SHRT_MAX
#define INT16_MIN SHRT_MIN
#define UINT16_MAX USHRT_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX
#define SIZE_MAX ULONG_MAX
#define INT64_C(number) number##LL
#define UINT64_C(number) number##ULL
#endif
)"},
    {"stdio.h", ""},
    {"stdlib.h", ""},
    {"string.h", ""},
});

/// The major version of the toolkit whose headers are in `folder`, or 0.
int major_version_in(const fs::path& folder) {
  constexpr std::string_view definition = "#define CUDART_VERSION";
  std::ifstream header{folder / "cuda_runtime_api.h"};
  for (std::string line; std::getline(header, line);) {
    if (line.starts_with(definition)) {
      return base::parse_integer<int>(line.substr(definition.size())).value_or(0) / 1000;
    }
  }
  return 0;
}

/// The include folders that belong to a folder of CUDA's libraries.
std::vector<fs::path> includes_beside(const fs::path& libraries, int major) {
  const fs::path home = libraries.parent_path();
  if (const fs::path packages = home.parent_path(); packages.filename() == "nvidia") {
    if (major > 12) return {packages / fmt::format("cu{}/include", major)};
    return {packages / "cuda_runtime/include", packages / "cuda_nvcc/include",
            packages / "cuda_cccl/include"};
  }
  // A toolkit's layout, then Debian's.
  for (const fs::path& folder : {home / "include", home.parent_path() / "include"}) {
    if (major_version_in(folder) == major) return {folder};
  }
  return {};
}

class IncludeScan {
 public:
  explicit IncludeScan(std::span<const fs::path> folders) : folders_{folders} {}

  /// False if a macro names a header. It ignores `#if` and comments, so it may find too many.
  bool scan(std::string_view source, const fs::path& home) {
    for (std::string_view line : base::split(source, '\n')) {
      const std::size_t hash = line.find('#');
      if (hash == std::string_view::npos) continue;
      line = base::trim(line.substr(hash + 1));
      if (line.find("__has_include") != std::string_view::npos) return false;
      if (!line.starts_with("include")) continue;
      line = base::trim(line.substr(std::string_view{"include"}.size()));
      if (line.find_first_of("\"<") != 0) return false;
      const fs::path name = line.substr(1, line.find_first_of("\">", 1) - 1);
      const auto follows = [&](const fs::path& folder) { return follow(folder / name); };
      if (!follows(home) || !std::ranges::all_of(folders_, follows)) return false;
    }
    return true;
  }

  std::string take() noexcept { return std::move(text_); }

 private:
  bool follow(const fs::path& path) {
    std::error_code error;
    const fs::path file = fs::canonical(path, error);
    if (!fs::is_regular_file(file, error) || !seen_.insert(file).second) return true;
    const std::string header = platform::SystemFiles{}.read(file.native());
    text_ += fmt::format("{} {}\n{}", path.native(), header.size(), header);
    return scan(header, path.parent_path());
  }

  std::span<const fs::path> folders_;
  std::set<fs::path> seen_;
  std::string text_;
};

void check(const Nvrtc& api, nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  throw Error{{.code = result == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory
                                                           : ErrorCode::unsupported,
               .operation = "run NVRTC",
               .cause = api.error_string(result)}};
}

Nvrtc load(bool may_be_13) {
  base::WantedLibrary wanted{
      .name = "NVRTC", .sonames = {"libnvrtc.so.12"}, .install = install_command(12)};
  if (may_be_13) wanted.sonames.insert(wanted.sonames.begin(), "libnvrtc.so.13");
  Nvrtc api{.path = base::find_library(wanted)};
  base::require_complete(api.library, wanted, api.path);
  check(api, api.version(&api.major, &api.minor));
  int count = 0;
  check(api, api.chip_count(&count));
  api.supported_chips.resize(static_cast<std::size_t>(count));
  check(api, api.chips(api.supported_chips.data()));
  // Older packages look for this only on the loader's path, or among what is loaded.
  const auto builtins = fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor);
  const base::SharedLibrary stays_loaded{(api.path.parent_path() / builtins).c_str()};
  return api;
}

class Program {
 public:
  Program(const Nvrtc& api, const NvrtcInput& input) : api_{&api} {
    std::vector<const char*> names{"headrace_definitions.h"};  // The prelude includes it.
    std::vector<const char*> texts{input.definitions.c_str()};
    for (const BuiltInHeader& header : built_in_headers()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    check(api, api.create(&handle_, input.source.c_str(), input.file_name.c_str(),
                          static_cast<int>(names.size()), texts.data(), names.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { api_->destroy(&handle_); }

  [[nodiscard]] nvrtcProgram handle() const noexcept { return handle_; }

  template <typename GetSize, typename Get>
  std::string fetch(GetSize get_size, Get get) const {
    std::size_t size = 0;
    check(*api_, get_size(handle_, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(*api_, get(handle_, bytes.data()));
    return bytes;
  }

 private:
  const Nvrtc* api_;
  nvrtcProgram handle_ = nullptr;
};

std::string without_terminator(const std::string& text) { return text.substr(0, text.find('\0')); }

}  // namespace

const Nvrtc& nvrtc(bool may_be_13) {
  static const auto* const loaded = new std::array<base::Lazy<Nvrtc>, 2>;
  return loaded->at(may_be_13 ? 1 : 0).get([&] { return load(may_be_13); });
}

std::string install_command(int major) {
  if (major > 12) {
    return "pip install nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl";
  }
  return "pip install nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 "
         "nvidia-cuda-cccl-cu12";
}

NvrtcOutput run(const Nvrtc& api, const NvrtcInput& input) {
  const Program program{api, input};
  for (const std::string& name : input.names) {
    check(api, api.add_name(program.handle(), name.c_str()));
  }
  std::vector<const char*> flags;
  for (const std::string& flag : input.flags) flags.push_back(flag.c_str());
  // From 12.9 on NVRTC keeps a cache of its own, for which it starts the driver.
  if (api.major > 12 || api.minor >= 9) flags.push_back("--no-cache");
  const nvrtcResult result =
      api.compile(program.handle(), static_cast<int>(flags.size()), flags.data());

  NvrtcOutput output{.has_failed = result != NVRTC_SUCCESS,
                     .log = without_terminator(program.fetch(api.log_size, api.log))};
  if (output.has_failed && !output.log.empty()) return output;
  check(api, result);
  output.ptx = without_terminator(program.fetch(api.ptx_size, api.ptx));
  output.cubin = program.fetch(api.cubin_size, api.cubin);
  for (const std::string& name : input.names) {
    const char* symbol = nullptr;
    check(api, api.symbol(program.handle(), name.c_str(), &symbol));
    output.symbols.emplace_back(symbol);
  }
  return output;
}

std::span<const BuiltInHeader> built_in_headers() noexcept { return headers; }

std::vector<fs::path> cuda_include_folders(const fs::path& nvrtc, int major,
                                           std::vector<fs::path> library_folders) {
  std::error_code error;
  library_folders.insert(library_folders.begin(), fs::canonical(nvrtc, error).parent_path());
  std::vector<fs::path> folders;
  for (const fs::path& libraries : library_folders) {
    for (const fs::path& include : includes_beside(libraries, major)) {
      for (const fs::path& candidate : {include, include / "cccl"}) {
        const fs::path folder = fs::canonical(candidate, error);
        if (!error && std::ranges::count(folders, folder) == 0) folders.push_back(folder);
      }
    }
  }
  return folders;
}

std::optional<std::string> included_text(std::string_view source, const fs::path& home,
                                         std::span<const fs::path> folders) {
  IncludeScan includes{folders};
  return includes.scan(source, home) ? std::optional{includes.take()} : std::nullopt;
}

}  // namespace headrace::compute
