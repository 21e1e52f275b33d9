#include "compute/kernels/compiler.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <initializer_list>

#include <fmt/core.h>

#include "base/shared_library.hpp"
#include "base/text.hpp"
#include "compute/kernels/image.hpp"
#include "compute/kernels/signature.hpp"

namespace headrace::compute {
namespace {

namespace fs = std::filesystem;

constexpr int chip_without_gpu = 80;
constexpr int oldest_chip_of_cuda_13 = 75;

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

Error refuse(ErrorCode code, std::string cause, std::string hint) {
  return Error{{.code = code,
                .operation = "compile the kernels",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

const Nvrtc& nvrtc_for(std::optional<Device> gpu) {
  return nvrtc(!gpu || (cuda::driver_version() >= 13000 &&
                        cuda::compute_capability(*gpu) >= oldest_chip_of_cuda_13));
}

std::string architecture_of(const ModuleOptions& options, const Nvrtc& api,
                            std::optional<Device> gpu) {
  if (!options.architecture.empty()) return options.architecture;
  const int chip = gpu ? cuda::compute_capability(*gpu) : chip_without_gpu;
  std::string architecture = architecture_for(chip, api.supported_chips);
  if (!architecture.empty()) return architecture;
  throw refuse(ErrorCode::unsupported,
               fmt::format("NVRTC {}.{} knows no GPU as old as sm_{}", api.major, api.minor, chip),
               "Load a cubin that an older CUDA has built");
}

/// As flags, macros would reach into NVRTC's own header, which `-DT=float` or `-DN=8` then breaks.
std::optional<std::string> directive_for(const std::string& flag) {
  if (flag.size() < 3 || !starts_with_any(flag, {"-D", "-U"})) return std::nullopt;
  const std::size_t equals = flag.find('=');
  const std::string name = flag.substr(0, equals).substr(2);
  if (flag[1] == 'U') return fmt::format("#undef {}\n", name);
  return fmt::format("#define {} {}\n", name,
                     equals == std::string::npos ? "1" : flag.substr(equals + 1));
}

/// Makes the names in the source's own namespaces visible outside them.
std::string directives_to_open(std::string_view source) {
  constexpr std::string_view keyword = "namespace ";
  const auto is_of_name = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == ':';
  };
  std::string directives;
  for (std::size_t at = 0; (at = source.find(keyword, at)) != std::string_view::npos;) {
    const std::string_view before = source.substr(0, at);
    at += keyword.size();
    if (before.find("//", before.rfind('\n') + 1) != std::string_view::npos) continue;
    const std::string_view name = base::trim(source.substr(at, source.find('{', at) - at));
    if (!name.empty() && std::ranges::all_of(name, is_of_name)) {
      directives += fmt::format("\nusing namespace {};", name);
    }
  }
  return directives;
}

struct DeclaredName {
  std::string_view name_start;  // With its closing quote, it is a whole name.
  std::string_view header;
};

constexpr auto declarations = std::to_array<DeclaredName>({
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

/// The text after `mark`, or nothing if there is no such mark.
std::string_view after(std::string_view text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  return at == std::string_view::npos ? std::string_view{} : text.substr(at + mark.size());
}

bool is_error(std::string_view line) {
  return !line.starts_with(' ') && (contains(line, " error: ") || contains(line, ": error ") ||
                                    contains(line, " error   : ") || contains(line, " fatal   : "));
}

/// Demangles the symbol that an error of ptxas quotes.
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
  const auto* const found = std::ranges::find_if(declarations, [&](const DeclaredName& row) {
    return identifier.starts_with(row.name_start);
  });
  return found == declarations.end() ? "" : found->header;
}

/// The error that explains NVRTC's log best, on one line, with the source that it quotes.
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

/// What to do about such an error, if that is known. `major` is NVRTC's version.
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

}  // namespace

std::string architecture_for(int chip, std::span<const int> supported) {
  int best = 0;
  for (const int known : supported) best = known <= chip ? std::max(best, known) : best;
  if (best == 0) return {};
  return fmt::format("{}_{}", best / 10 == chip / 10 ? "sm" : "compute", best);
}

Compiler::Compiler(std::string source, const fs::path& path, const ModuleOptions& options,
                   std::optional<Device> gpu)
    : api_{&nvrtc_for(gpu)},
      shown_name_{path.empty() ? "kernel.cu" : path.native()},
      cuda_folders_{cuda_include_folders(api_->path, api_->major, base::library_folders())} {
  input_.file_name =
      path.empty() ? cache_.file_with(source).value_or(shown_name_) : fs::absolute(path);
  input_.source = std::move(source);
  input_.flags = {"--gpu-architecture=" + architecture_of(options, *api_, gpu),
                  "--generate-line-info", "--device-as-default-execution-space",
                  fmt::format("--pre-include={}", prelude)};
  for (const std::string& flag : options.flags) {
    if (starts_with_any(flag, {"-arch", "--gpu-architecture"})) {
      throw refuse(ErrorCode::invalid_argument, "the flags name an architecture",
                   "Give it as the option `architecture`");
    }
    if (const auto directive = directive_for(flag)) {
      input_.definitions += *directive;
    } else {
      input_.flags.push_back(flag);
    }
  }
  for (const fs::path& folder : options.include_folders) {
    if (std::error_code error; !fs::is_directory(folder, error)) {
      throw refuse(ErrorCode::not_found, "there is no folder " + base::quote(folder.native()),
                   "Check include_folders");
    }
    user_folders_.push_back(fs::absolute(folder));
  }
  for (const auto* folders : {&user_folders_, &cuda_folders_}) {
    for (const fs::path& folder : *folders) input_.flags.push_back("-I" + folder.native());
  }
  const auto hides_headers = [](const std::string& flag) {
    return starts_with_any(flag, {"-I", "-include", "--include-path", "--pre-include"});
  };
  if (std::ranges::any_of(options.flags, hides_headers)) cache_ = DiskCache{{}};
}

NvrtcOutput Compiler::compile(std::vector<std::string> names) const {
  NvrtcInput input = input_;
  input.names = std::move(names);
  NvrtcOutput output = run_cached(input);
  output.log = printable_log(std::move(output.log));
  if (!output.has_failed) return output;
  const std::string error = main_error(output.log);
  throw CompileError{{.code = ErrorCode::invalid_argument,
                      .operation = "compile the kernels",
                      .cause = error,
                      .hint = hint_for(error, api_->major)},
                     output.log};
}

std::string Compiler::type_of_address(const std::string& name) const {
  NvrtcInput input = input_;
  input.names = {fmt::format("{}<decltype(&{})>", type_probe, name)};
  std::string& architecture = input.flags.front();  // PTX will do, and takes less time.
  if (const auto at = architecture.find("sm_"); at != std::string::npos) {
    architecture.replace(at, 2, "compute");
  }
  NvrtcOutput output = run_cached(input);
  if (output.has_failed) {  // An `extern "C"` name may be in a namespace, or overloaded.
    input.source += directives_to_open(input_.source);
    input.source +=
        "\ntemplate <typename... P> auto headrace_void(void (*f)(P...)) -> decltype(f);";
    input.names = {fmt::format("{}<decltype(headrace_void(&{}))>", type_probe, name)};
    output = run_cached(input);
  }
  if (output.has_failed) return {};
  const std::string probe = demangle(output.symbols.front());
  const std::size_t start = probe.find('<') + 1;
  return std::string{base::trim(probe.substr(start, probe.rfind('>') - start))};
}

NvrtcOutput Compiler::run_cached(const NvrtcInput& input) const {
  constexpr std::size_t texts = 3;
  const std::optional<std::string> key = key_of(input);
  if (auto parts = key ? cache_.find(*key) : std::nullopt;
      parts && parts->size() == texts + input.names.size()) {
    return {.log = std::move((*parts)[0]),
            .ptx = std::move((*parts)[1]),
            .cubin = std::move((*parts)[2]),
            .symbols = {parts->begin() + texts, parts->end()}};
  }
  NvrtcOutput output = run(*api_, input);
  // A header that changed meanwhile would leave code under the wrong key.
  if (key && !output.has_failed && key == key_of(input)) {
    std::vector parts{output.log, output.ptx, output.cubin};
    parts.insert(parts.end(), output.symbols.begin(), output.symbols.end());
    cache_.keep(*key, parts);
  }
  return output;
}

/// The cache key: all that the output depends on. CUDA's own files enter it by modification time.
std::optional<std::string> Compiler::key_of(const NvrtcInput& input) const {
  std::optional<std::string> key =
      included_text(input.source, fs::path{input.file_name}.parent_path(), user_folders_);
  if (!key) return std::nullopt;
  const auto add = [&](std::string_view text) { key->append(text).push_back('\0'); };
  const auto add_installed = [&](const fs::path& path) {
    std::error_code error;
    add(fmt::format("{} {}", path.native(),
                    fs::last_write_time(path, error).time_since_epoch().count()));
  };
  add(fmt::format("{}.{}", api_->major, api_->minor));
  add_installed(api_->path);
  std::ranges::for_each(cuda_folders_, add_installed);
  for (const BuiltInHeader& header : built_in_headers()) add(header.text);
  add(input.file_name);
  add(input.definitions);
  add(input.source);
  std::ranges::for_each(input.flags, add);
  std::ranges::for_each(input.names, add);
  return key;
}

/// Makes the log safe to print, and calls the source by the user's name for it.
std::string Compiler::printable_log(std::string log) const {
  for (std::size_t at = 0; (at = log.find(input_.file_name, at)) != std::string::npos;
       at += shown_name_.size()) {
    log.replace(at, input_.file_name.size(), shown_name_);
  }
  std::ranges::replace(log, '\t', ' ');
  std::erase(log, '\r');
  std::string text;
  for (const std::string_view line : base::split(log, '\n')) text += base::printable(line) + '\n';
  return text;
}

}  // namespace headrace::compute
