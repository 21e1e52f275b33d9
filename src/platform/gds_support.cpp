#include "platform/gds_support.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/text.hpp"

namespace headrace::platform {
namespace {

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// A text search is enough, since a false positive costs only one probe, which decides.
bool p2pdma_is_asked_for(const SystemFiles& system) {
  if (const char* setting = std::getenv("CUFILE_USE_PCIP2PDMA")) {
    if (base::lower_case(setting) == "true") return true;
  }
  const char* const path = std::getenv("CUFILE_ENV_PATH_JSON");
  std::string settings = plain_json(system.read(path != nullptr ? path : "/etc/cufile.json"));
  std::erase_if(settings, [](char letter) { return holds(" \t\r\n", {&letter, 1}); });
  return holds(settings, R"("use_pci_p2pdma":true)");
}

/// The length of the string, comment or single character that `rest` starts with.
std::size_t token_length(std::string_view rest) {
  if (rest.starts_with("//")) return std::min(rest.find('\n'), rest.size());
  if (rest.starts_with("/*")) return std::min(rest.find("*/", 2), rest.size() - 2) + 2;
  if (rest.front() != '"') return 1;
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '"') end += rest[end] == '\\' ? 2U : 1U;
  return std::min(end + 1, rest.size());
}

}  // namespace

std::optional<std::string> gds_obstacle(const SystemFiles& system) {
  if (holds(base::lower_case(system.read("/proc/sys/kernel/osrelease")), "microsoft")) {
    return "WSL has no GPUDirect Storage";
  }
  if (system.exists("/proc/driver/nvidia-fs")) {
    if (system.exists("/dev/nvidia-fs0")) return std::nullopt;
    return "nvidia-fs is loaded, but its devices /dev/nvidia-fs* are missing";
  }
  if (p2pdma_is_asked_for(system)) return std::nullopt;
  return "nvidia-fs is not loaded, and cufile.json does not turn on P2PDMA";
}

std::string plain_json(std::string text) {
  if (text.starts_with("\xef\xbb\xbf")) text.replace(0, 3, 3, ' ');
  char* previous = nullptr;  // The last token that means something.
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = token_length(std::string_view{text}.substr(at));
    char* const token = &text[at];
    if (*token == '/' && length > 1) {
      std::replace_if(token, token + length, [](char letter) { return letter != '\n'; }, ' ');
    } else if (std::string_view{" \t\r\n"}.find(*token) == std::string_view::npos) {
      if ((*token == '}' || *token == ']') && previous != nullptr && *previous == ',') {
        *previous = ' ';
      }
      previous = token;
    }
    at += length;
  }
  return text;
}

}  // namespace headrace::platform
