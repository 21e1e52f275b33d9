#include "stats/nvidia_fs.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace headrace::monitor {
namespace {

/// "Reads Bandwidth(MiB/s)" becomes "reads_bandwidth_mib_s".
std::string name_from(std::string_view words) {
  std::string name;
  for (const char letter : base::lower_case(words)) {
    if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9')) {
      name += letter;
    } else if (!name.empty() && !name.ends_with('_')) {
      name += '_';
    }
  }
  if (name.ends_with('_')) name.pop_back();
  return name;
}

void add(NvidiaFs::Numbers& numbers, std::string_view words, std::string_view value) {
  const auto number = base::parse_integer<std::uint64_t>(value);
  if (const std::string name = name_from(words); number && !name.empty()) numbers[name] = *number;
}

/// Adds each word that reads `key=number`.
void add_pairs(NvidiaFs::Numbers& numbers, std::string_view label, std::string_view words) {
  for (const std::string_view word : base::split(words, ' ')) {
    const std::size_t sign = word.find('=');
    if (sign == std::string_view::npos) continue;
    add(numbers, std::string{label}.append(" ").append(word.substr(0, sign)),
        word.substr(sign + 1));
  }
}

}  // namespace

std::optional<NvidiaFs> read_nvidia_fs(const platform::SystemFiles& system) {
  if (!system.exists("/proc/driver/nvidia-fs")) return std::nullopt;
  std::string text = system.read("/proc/driver/nvidia-fs/stats");
  std::ranges::replace(text, '\t', ' ');

  NvidiaFs found;
  for (const std::string_view line : base::split(text, '\n')) {
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) continue;
    const std::string_view label = line.substr(0, colon);
    const std::string_view rest = base::trim(line.substr(colon + 1));
    if (label.starts_with("GPU ")) {
      add_pairs(found.gpus[base::printable(base::split(line, ' ')[1])], "", rest);
    } else if (label == "IO stats" && rest.starts_with("Disabled")) {
      found.notes.emplace_back(
          "nvidia-fs is not counting reads and writes. To turn that on: "
          "echo 1 | sudo tee /sys/module/nvidia_fs/parameters/rw_stats_enabled");
    } else {
      add(found.counters, label, rest);
      add_pairs(found.counters, label, rest);
    }
  }
  if (found.counters.empty()) {
    found.notes.emplace_back(
        "nvidia-fs is loaded, but its counters are unknown: "
        "/proc/driver/nvidia-fs/stats is unreadable or garbled");
  }
  return found;
}

}  // namespace headrace::monitor
