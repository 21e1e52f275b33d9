#include "compute/kernels/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/core.h>

#include "base/text.hpp"
#include "compute/kernels/nvrtc.hpp"
#include "compute/kernels/signature.hpp"

namespace headrace::compute {
namespace {

struct Declared {
  std::string_view name_start;  // With its closing quote, it is a whole name.
  std::string_view header;
};

constexpr auto declarations = std::to_array<Declared>({
    {"half\"", "cuda_fp16.h"},
    {"half2\"", "cuda_fp16.h"},
    {"__half", "cuda_fp16.h"},
    {"__nv_bfloat16", "cuda_bf16.h"},
    {"nv_bfloat16", "cuda_bf16.h"},
    {"FLT_", "float.h"},
    {"DBL_", "float.h"},
    {"int8_t", "stdint.h"},
    {"int16_t", "stdint.h"},
    {"int32_t", "stdint.h"},
    {"int64_t", "stdint.h"},
    {"uint8_t", "stdint.h"},
    {"uint16_t", "stdint.h"},
    {"uint32_t", "stdint.h"},
    {"uint64_t", "stdint.h"},
    {"uintptr_t", "stdint.h"},
});

constexpr auto cuda_headers =
    std::to_array<std::string_view>({"cooperative_groups", "crt/", "cuComplex.h", "cub/", "cuda.h",
                                     "cuda/", "cuda_", "mma.h", "nv/", "thrust/"});

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Empty if there is no such mark.
std::string_view after(std::string_view text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  return at == std::string_view::npos ? std::string_view{} : text.substr(at + mark.size());
}

bool is_error(std::string_view line) {
  return !line.starts_with(' ') && (contains(line, " error: ") || contains(line, ": error ") ||
                                    contains(line, " error   : ") || contains(line, " fatal   : "));
}

/// ptxas quotes symbols.
std::string with_source_names(std::string_view error) {
  const std::size_t start = error.find("'_Z");
  const std::size_t end =
      start == std::string_view::npos ? std::string_view::npos : error.find('\'', start + 1);
  if (end == std::string_view::npos) return std::string{error};
  return fmt::format("{}{}{}", error.substr(0, start + 1),
                     demangle(std::string{error.substr(start + 1, end - start - 1)}),
                     error.substr(end));
}

std::string_view header_of(std::string_view identifier) {
  const auto* const found = std::ranges::find_if(
      declarations, [&](const Declared& row) { return identifier.starts_with(row.name_start); });
  return found == declarations.end() ? "" : found->header;
}

}  // namespace

std::string main_error(std::string_view log) {
  const std::vector<std::string_view> lines = base::split(log, '\n');
  auto error = std::ranges::find_if(lines, is_error);
  if (error == lines.end()) return lines.empty() ? "" : std::string{lines.front()};
  // With an unknown type for its first parameter, a kernel is taken for a variable.
  if (contains(*error, "\"__global__\" does not apply here")) {
    const auto cause = std::find_if(error, lines.end(), [](std::string_view line) {
      return is_error(line) && line.ends_with(" is undefined");
    });
    if (cause != lines.end()) error = cause;
  }
  // The quoted source is the line above the caret.
  const auto caret = std::find_if(error + 1, lines.end(), [](std::string_view line) {
    return base::trim(line) == "^" || !line.starts_with(' ');
  });
  if (caret == lines.end() || base::trim(*caret) != "^") return with_source_names(*error);
  const std::string_view source = base::trim(caret[-1]);
  // NVRTC makes up a file for the names of templates.
  if (const auto name = after(source, "#pragma nv_mangled_name "); !name.empty()) {
    return fmt::format("{}, in the name `{}`", after(*error, "error: "), name);
  }
  return fmt::format("{}, in `{}`", *error, source);
}

std::string hint_for(std::string_view error, int major) {
  const std::string_view unknown = after(error, "identifier \"");
  if (const auto header = header_of(unknown); !header.empty()) {
    return fmt::format("Add `#include <{}>`", header);
  }
  if (unknown.starts_with("cudaMalloc") || unknown.starts_with("cudaMemcpy") ||
      contains(error, "device-side kernel launch")) {
    return "Leave out host code such as main: a module holds only what runs on the GPU";
  }
  const std::string_view missing = after(error, "open source file \"");
  if (missing.empty()) return {};
  if (std::ranges::any_of(cuda_headers, [&](auto start) { return missing.starts_with(start); })) {
    return fmt::format("Install CUDA's headers with `{}`", install_command(major));
  }
  return "Name its folder in include_folders. In place of the C++ library, use <cuda/std/...>";
}

}  // namespace headrace::compute
