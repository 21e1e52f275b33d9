#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <nvrtc.h>

#include "base/shared_library.hpp"

// NVRTC, and the headers that a kernel's source can include.
namespace headrace::compute {

/// NVRTC's function table. CUDA 12 and 13 both have all of these.
struct Nvrtc {
  std::filesystem::path path;
  base::SharedLibrary library{path.c_str()};

  template <auto Function>
  using As = decltype(Function);

  // clang-format off
  As<nvrtcVersion> version = library.required("nvrtcVersion");
  As<nvrtcGetErrorString> error_string = library.required("nvrtcGetErrorString");
  As<nvrtcGetNumSupportedArchs> chip_count = library.required("nvrtcGetNumSupportedArchs");
  As<nvrtcGetSupportedArchs> chips = library.required("nvrtcGetSupportedArchs");
  As<nvrtcCreateProgram> create = library.required("nvrtcCreateProgram");
  As<nvrtcDestroyProgram> destroy = library.required("nvrtcDestroyProgram");
  As<nvrtcAddNameExpression> add_name = library.required("nvrtcAddNameExpression");
  As<nvrtcCompileProgram> compile = library.required("nvrtcCompileProgram");
  As<nvrtcGetLoweredName> symbol = library.required("nvrtcGetLoweredName");
  As<nvrtcGetProgramLogSize> log_size = library.required("nvrtcGetProgramLogSize");
  As<nvrtcGetProgramLog> log = library.required("nvrtcGetProgramLog");
  As<nvrtcGetPTXSize> ptx_size = library.required("nvrtcGetPTXSize");
  As<nvrtcGetPTX> ptx = library.required("nvrtcGetPTX");
  As<nvrtcGetCUBINSize> cubin_size = library.required("nvrtcGetCUBINSize");
  As<nvrtcGetCUBIN> cubin = library.required("nvrtcGetCUBIN");
  // clang-format on

  int major = 0;
  int minor = 0;
  std::vector<int> supported_chips{};
};

/// Loads NVRTC 12, or 13 if `may_be_13`. Throws `unsupported`, with the command that installs it.
[[nodiscard]] const Nvrtc& nvrtc(bool may_be_13);

/// The command that installs that CUDA's NVRTC and headers.
[[nodiscard]] std::string install_command(int major);

struct NvrtcInput {
  std::string source;
  std::string file_name;
  std::string definitions;  ///< Of macros. They come after NVRTC's own header and the prelude.
  std::vector<std::string> flags;
  std::vector<std::string> names;  ///< Of templates to instantiate.
};

struct NvrtcOutput {
  bool has_failed = false;
  std::string log{};
  std::string ptx{};
  std::string cubin{};                 ///< Empty for a `compute_` architecture.
  std::vector<std::string> symbols{};  ///< One for each name.
};

/// Compiles with the `built_in_headers`.
[[nodiscard]] NvrtcOutput run(const Nvrtc& api, const NvrtcInput& input);

struct BuiltInHeader {
  const char* name;
  const char* text;
};

/// Comes before every source. It declares the kernel template `type_probe`, whose mangled name
/// tells the type that it is instantiated with.
inline constexpr const char* prelude = "headrace_prelude.h";
inline constexpr const char* type_probe = "headrace_type_of";

/// The prelude, and substitutes for the C headers that kernels include, which NVRTC lacks.
[[nodiscard]] std::span<const BuiltInHeader> built_in_headers() noexcept;

/// The folders with CUDA's headers of that major version: first those beside `nvrtc`, then those
/// beside any of `library_folders`.
[[nodiscard]] std::vector<std::filesystem::path> cuda_include_folders(
    const std::filesystem::path& nvrtc, int major,
    std::vector<std::filesystem::path> library_folders);

/// The path and text of each of the user's headers that `source`, a file in `home`, might include.
/// Nothing if that cannot be told, since a macro names a header.
[[nodiscard]] std::optional<std::string> included_text(
    std::string_view source, const std::filesystem::path& home,
    std::span<const std::filesystem::path> folders);

}  // namespace headrace::compute
