#include "command.hpp"

#include <charconv>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "base/url.hpp"
#include "cuda/context.hpp"

namespace headrace::cli {

void Flags::number(const char* name, unsigned& value, unsigned least, unsigned most,
                   const char* help) {
  option(name, "N", help,
         [=, &value](auto& text) { value = parse_number(name, text, least, most); });
}

Error usage_error(std::string_view cause, std::string hint) {
  std::string shown;  // It may repeat an argument, and that may be a signed URL.
  for (const std::string_view word : base::split(cause, ' ')) {
    if (!shown.empty()) shown += ' ';
    shown += base::without_secrets(word);
  }
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "understand the command line",
                .cause = base::printable(shown),
                .hint = std::move(hint)}};
}

unsigned parse_number(const char* flag, std::string_view text, unsigned least, unsigned most) {
  const auto number = base::parse_integer<unsigned>(text);
  if (number && *number >= least && *number <= most) return *number;
  throw usage_error(fmt::format("{} takes {} to {}, not {}", flag, least, most, base::quote(text)));
}

double parse_seconds(const char* flag, std::string_view text, double least) {
  double seconds = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), seconds);
  const bool is_in_range = seconds > 0 && seconds >= least && seconds <= 3600;
  if (error == std::errc{} && stop == text.end() && is_in_range) return seconds;
  throw usage_error(fmt::format("{} takes {} to 3600 seconds, not {}", flag,
                                least > 0 ? fmt::format("{}", least) : "over 0",
                                base::quote(text)));
}

std::filesystem::path own_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

void declare_device(Flags& flags, std::optional<Device>& device) {
  flags.option("--device", "auto|host|cuda:N",
               "The GPU to use, or host for CPU memory (default: cuda:0 if it works, else host)",
               [&device](const std::string& text) {
                 if (base::lower_case(text) != "auto") device = Device::parse(text);
               });
}

void EngineArguments::declare(Flags& flags) {
  engine = EngineOptions::from_environment();
  declare_device(flags, device);
  flags.option("--cache", "auto|keep|bypass",
               "Whether to use the page cache (keep) or direct I/O (bypass)",
               [this](const auto& text) { engine.cache = parse_cache(text); });
  flags.option("--route", "auto|host|staged|packed|pinned|gds|cufile-compat",
               "Force the route that the data takes (default: auto)",
               [this](const auto& text) { engine.route = parse_route(text); });
  flags.number("--threads", engine.threads, 0, EngineOptions::max_threads,
               "The number of I/O threads (default: one per CPU, up to 16)");
  flags.json(json);
}

Target choose_target(std::optional<Device> device, const char* instead) {
  Target host{.device = Device::host(), .description = "host memory", .notes = {}};
  if (device && device->is_host()) return host;
  try {
    const Device gpu = device.value_or(Device::cuda(0));
    return {.device = gpu,
            .description = fmt::format("{} ({})", to_string(gpu), base::printable(cuda::name(gpu))),
            .notes = {}};
  } catch (const Error& error) {
    if (device || error.code() != ErrorCode::no_device) throw;
    host.notes.push_back(
        fmt::format("no GPU can be used, so {}: {}", instead, error.details().cause));
    return host;
  }
}

}  // namespace headrace::cli
