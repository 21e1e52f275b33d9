#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "doctor/facts/facts.hpp"
#include "doctor/facts/machine_files.hpp"
#include "doctor/facts/observations.hpp"

namespace headrace::diagnose {

/// Where a saved machine has cuFile's log.
inline constexpr const char* saved_log = "/cufile.log";

struct ExaminationOptions {
  Names paths{};  ///< By default the working folder, or those that a saved machine was asked about.
  std::optional<std::string> sysroot{};  ///< A saved machine, or the folder that a bundle made.
  std::optional<std::string> log{};      ///< By default where cuFile would have put it.
  std::chrono::seconds time_limit{30};   ///< For all that touches the GPU.
};

/// A machine's facts, and where they came from.
struct Examination {
  bool is_live = false;
  MachineFiles files{""};
  Observations observed{};
  Facts facts{};
};

/// Throws only if a path, the sysroot or the log that was named is unfit. Without a sysroot it
/// forks, so the caller must have one thread and must not have started CUDA.
[[nodiscard]] Examination examine(const ExaminationOptions& options);

}  // namespace headrace::diagnose
