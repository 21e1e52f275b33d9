#pragma once

#include <optional>
#include <string>

#include "doctor/facts/facts.hpp"
#include "doctor/facts/sources.hpp"

namespace headrace::cli::doctor {

/// Where a saved machine has cuFile's log.
inline constexpr const char* saved_log = "/cufile.log";

struct ExaminationOptions {
  Names paths{};  ///< By default the working folder, or those that a saved machine was asked about.
  std::optional<std::string> sysroot{};  ///< A saved machine, or the folder that a bundle made.
  std::optional<std::string> log{};      ///< By default where cuFile would have put it.
  unsigned timeout_seconds = 30;         ///< For all that touches the GPU.
};

/// A machine's facts, and where they came from.
struct Examination {
  bool is_live = false;
  MachineFiles files{""};
  Facts facts{};
};

/// Throws only if a path, the sysroot or the log that was named cannot be used. Without a sysroot
/// it forks, so the caller must have one thread and must not have started CUDA.
[[nodiscard]] Examination examine(const ExaminationOptions& options);

/// The folder that a bundle unpacks to.
inline constexpr const char* bundle_folder = "headrace-machine";

/// Writes what the examination read and observed as a redacted .tar.gz, which gets the same
/// findings. `path` is replaced whole or not at all, and only if it is empty or a bundle.
void write_bundle(const Examination& examination, const std::string& path);

}  // namespace headrace::cli::doctor
