#include "doctor/rules/fixes.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace headrace::cli::doctor::fixes {

std::string install_cufile(const Facts& facts) {
  const bool needs_cuda_12 = facts.driver.cuda_version.value_or(13000) < 13000 ||
                             is_before(facts.driver.version, {580, 0, 0}) ||
                             std::ranges::any_of(facts.gpus, &Gpu::is_before_turing);
  return fmt::format(
      "# Or, with no root: pip install --upgrade {}, where Headrace is installed.\n"
      "sudo apt-get install {} && sudo ldconfig",
      needs_cuda_12 ? "nvidia-cufile-cu12" : "nvidia-cufile",
      needs_cuda_12 ? "libcufile-12-9" : "libcufile-13-0");
}

std::string edit_settings(const CuFileSettings& settings, std::string_view what) {
  // sudoedit refuses a file in a folder that its caller can write.
  return fmt::format("{}{} {}", what.empty() ? "" : fmt::format("# {}\n", what),
                     settings.path.starts_with("/etc/") ? "sudoedit" : "${EDITOR:-vi}",
                     shell_quote(settings.path));
}

std::string trace(const Place& place) {
  const std::size_t end = place.is_file ? place.path.rfind('/') : std::string::npos;
  return fmt::format(
      "# Try every route there, then read cufile.log, or give it to the doctor with --log:\n"
      "CUFILE_LOGGING_LEVEL=DEBUG CUFILE_LOGFILE_PATH=cufile.log headrace verify --raw {}",
      shell_quote(end == 0 ? "/" : place.path.substr(0, end)));
}

}  // namespace headrace::cli::doctor::fixes
