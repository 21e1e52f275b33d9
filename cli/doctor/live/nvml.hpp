#pragma once

#include <span>
#include <string>

#include "doctor/live/isolation.hpp"

namespace headrace::diagnose {

/// Tells the use of BAR1 and the NVLinks of the GPUs at `addresses`, as far as NVML knows them.
void ask_nvml(std::span<const std::string> addresses, const Tell& tell);

}  // namespace headrace::diagnose
